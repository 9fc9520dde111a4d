"""What runs a plan. protocol.py says all that the rest of logprobe may ask of one."""
