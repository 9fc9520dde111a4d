"""The engine runs plans on models. protocol.py defines all that the rest of logprobe may ask of a back end."""
