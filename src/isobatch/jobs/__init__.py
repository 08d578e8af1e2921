"""Files in, results out: every row exactly once."""
