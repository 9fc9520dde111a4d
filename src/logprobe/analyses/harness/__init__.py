"""logprobe as a model of lm-evaluation-harness. Only `model.py` and `plugin.py` import it when they are imported."""
