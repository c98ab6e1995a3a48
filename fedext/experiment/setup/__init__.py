"""From options to a `Launch`: a run that lacks only its Grid."""
