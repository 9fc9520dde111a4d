"""Planners turn tokens into rows to run and positions to read. They are pure functions on arrays."""
