"""Users' files, wherever they are and however they were saved: lines and tables, in and out."""
