"""Analyses of which continuation a model prefers: minimal pairs, multiple choice and predictions."""
