"""Files and frames of every kind, read into one table whose cells are as they were typed."""
