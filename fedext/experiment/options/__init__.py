"""What can be said of an experiment. Nothing heavy is imported here, so that `--help` is quick."""
