"""A run put to use: its model, and what that makes of new data."""
