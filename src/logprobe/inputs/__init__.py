"""Records to texts: columns, joining, words and conversations."""
