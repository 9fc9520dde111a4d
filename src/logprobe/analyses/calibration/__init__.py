"""Calibration: the temperature at which a model predicts best, and how its perplexity depends on length."""
