"""What travels between server and node: Flower's records, its private calls, and the layout of a NumPyClient."""
