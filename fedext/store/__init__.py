"""What is kept on the disk: run folders, checkpoints, their codec, and files that are replaced whole."""
