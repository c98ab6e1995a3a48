"""A device's side: its check, its data, and the SuperNode that is kept running."""
