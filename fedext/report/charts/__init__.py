"""The report's figures. Each is as wide as a column of a paper, or a phone."""
