"""How each kind of model turns tokens into a plan, and which options apply to it."""
