"""texts → encode → plan → run → Scores."""
