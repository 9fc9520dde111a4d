"""`Scores`: its tables, the alignment of tokens to words, its summary and saving."""
