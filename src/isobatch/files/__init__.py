"""Users' files, wherever they are and however they were saved: reading lines and tables, and writing tables."""
