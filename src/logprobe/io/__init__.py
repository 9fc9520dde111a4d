"""Bytes to records and back: one streaming reader for each format, and writers whose files appear whole."""
