"""The local viewer: its settings, its guards and its routes."""
