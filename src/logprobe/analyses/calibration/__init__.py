"""The best temperature, and how perplexity depends on length."""
