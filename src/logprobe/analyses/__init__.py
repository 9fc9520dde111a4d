"""Analyses ask a question of a model's probabilities. Each is a function over the driver, with a small result."""
