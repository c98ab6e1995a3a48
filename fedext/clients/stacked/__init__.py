"""Small models on small batches spend their time in overhead, which a stack of them pays only once.

No reply is needed before its task ends. So `simulate` trains the tasks that a `TorchClient` has in flight together, as
one batch. Each has its own weights, data, steps, rate and optimiser state, and gets the batches, crops and dropout
masks that it would have drawn alone. Stacks follow the instructions of all of fedext's strategies.

This is on by default for models of up to 64 MiB. `stack=False`, or `--stack off`, turns it off. `stack=True`, or
`--stack on`, lifts that limit, and makes it an error if the client cannot be stacked. By default such a client trains
one task at a time on each core, and the log says why.
"""

# Every tensor here has the clients along its first dimension, in falling order of their steps. Those that are still
# training are thus always the first few.
