"""The back end for torch modules: loading, the probe, the runner, the head and its kernel."""
