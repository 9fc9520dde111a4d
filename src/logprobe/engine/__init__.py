"""Planners turn tokens into rows to run and positions to read. One runner executes every plan."""
