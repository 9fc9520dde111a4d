"""The local viewer, which scores what is typed or shows a saved run."""
