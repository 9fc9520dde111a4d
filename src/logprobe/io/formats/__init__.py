"""A reader for each format. Those of general formats yield records, and those of linguistics return a whole table."""
