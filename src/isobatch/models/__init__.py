"""One file for each family: its mathematics and its weight names."""
