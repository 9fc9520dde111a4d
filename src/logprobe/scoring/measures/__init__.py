"""What can be added to the scores of texts."""
