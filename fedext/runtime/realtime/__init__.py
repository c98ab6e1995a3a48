"""A strategy cannot tell a virtual clock from a real one, but on real nodes the run around it differs a little.

The start waits up to 10 s for nodes to stop connecting. A node gets one message at a time, so its evaluations and its
tasks queue behind one another. That wait counts towards no time-out, `deadline` or speed estimate, but it can make a
task miss its FedCompass group or its TimelyFL round.
"""

# This package is the clock of a real Grid.
