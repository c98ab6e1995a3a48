"""One module for each format or source of data."""
