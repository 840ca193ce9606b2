"""Users' delimited text files, from cells to features, labels and edges."""
