"""Measurement code that all studies use: cases, frameworks, validation, timing and result files."""
