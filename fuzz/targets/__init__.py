"""One parser in each file. Any exception that leaves `check` is a fault."""
