"""A fault of a device costs its task, and the run goes on.

- **It loses power or its link.** Its task fails within a minute, and another device takes its place. It gets work again
  on its return. If it restarts too quickly to be missed, its new session is noticed, and the task fails at once.
- **Its link is slow, or drops for some seconds.** The update still arrives, since it travels in small pieces. An upload
  that stalls holds up no other reply, and no timer.
- **A task hangs.** It fails at `--timeout`, which is an hour by default. A warm node then ends the task's process, and
  takes work again. Flower's own node does so after twice that time.
- **A task crashes, or runs out of memory.** It fails [at once on a warm node](docs/reference/warm-node.md#faults), and
  after a minute on Flower's.
"""

# This package is a device's side: its check, its data, and the SuperNode that is kept running.
