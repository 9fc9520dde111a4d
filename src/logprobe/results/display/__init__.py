"""Plain tables drawn for people."""
