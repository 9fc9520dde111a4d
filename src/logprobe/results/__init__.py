"""The base of all results, and `Scores` with its tables, summary, plots and page."""
