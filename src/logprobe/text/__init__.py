"""What users bring: files and their encodings, the joining of parts, and where words lie."""
