"""Texts to token ids that know their place in the text."""
