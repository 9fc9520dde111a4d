"""A reader for each format. Each finds how a file is laid out, and yields its records."""
