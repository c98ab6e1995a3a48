"""Many runs together: sweeps, tuning, and going on after an interruption."""
