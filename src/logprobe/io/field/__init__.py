"""The formats of linguistics, each read whole into a table that knows its text column and its groups."""
