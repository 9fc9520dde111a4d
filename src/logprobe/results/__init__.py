"""Scores: their tables, their summary, and the files that they are written to."""
