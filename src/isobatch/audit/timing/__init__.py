"""`isobatch audit timing`. It measures only servers that it starts itself, on loopback."""
