"""The word-frequency bias of a model's head: finding it, measuring it, and generating with it scaled."""
