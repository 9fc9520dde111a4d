"""Tables to files, which appear whole or not at all."""
