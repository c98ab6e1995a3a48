"""A fault of the server costs at most the work since the last checkpoint.

- **The SuperLink does not answer.** Calls are repeated for up to twice the timeout.
- **The SuperLink or the ServerApp dies.** `fedext deploy server` starts both again, and resumes. After three deaths in
  ten minutes it exits with status 1. Flower's log is `state/superlink.log` in the bundle.
- **The server loses power.** The run resumes when the command is run again. Devices keep trying to connect.
- **The disk is full.** The run stops, with its last checkpoint intact.

Under Flower's own strategies, and with Flower 1.39, the SuperLink keeps the model of each message that expired
undelivered until its run ends. If tasks often hang there, restart the server now and then.
"""

# This package is the server's side: a SuperLink, the gateway in front of it, and the run that is kept going on it.
