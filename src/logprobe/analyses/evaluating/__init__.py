"""`logprobe.evaluate`: many models on many tasks."""
