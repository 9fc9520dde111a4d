"""Which continuation a model prefers: minimal pairs, next tokens and candidates."""
