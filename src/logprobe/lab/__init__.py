"""Tools for people who build models: the audit for leaks, and training."""
