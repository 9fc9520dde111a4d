"""The back end for torch modules. backend.py ties it together, and runner.py holds the loop that runs every plan."""
