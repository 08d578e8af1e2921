"""Keys, limits, usage and statistics."""
