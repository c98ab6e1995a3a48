"""The server's side: a SuperLink, the gateway in front of it, and the run that is kept going on it."""
