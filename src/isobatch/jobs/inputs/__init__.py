"""Sources of rows, and the request that each row becomes."""
