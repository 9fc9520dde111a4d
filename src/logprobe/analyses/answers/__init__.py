"""Verbs that explain an answer: `attribute` finds its sources, and `replay` why its sampler scored it otherwise."""
