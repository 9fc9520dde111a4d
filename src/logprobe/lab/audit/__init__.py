"""Find out by intervention whether a model reads inputs that it should not."""
