"""Running statistics with differential privacy under continual observation."""
