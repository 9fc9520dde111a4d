"""Scoring: documents are tokenized (job.py), planned (objectives.py), run (driver.py) and tabulated (tabulating.py)."""
