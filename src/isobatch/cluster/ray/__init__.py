"""Data parallelism: jobs on Ray Data. Ray is imported only when used."""
