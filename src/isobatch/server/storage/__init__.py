"""The server's data folder: its database and files."""
