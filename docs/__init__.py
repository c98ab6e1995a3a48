"""The tools that make the manual."""
