"""Loading a model, learning what it is, and turning text into its tokens."""
