"""The clock of a real Grid."""
