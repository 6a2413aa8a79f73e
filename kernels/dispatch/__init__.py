"""Argument validation, `select_implementation` and its size thresholds."""
