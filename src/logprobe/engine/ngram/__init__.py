"""N-gram models, run by KenLM."""
