"""Renders results as tables, plots, CSV and Markdown, and compares two results."""
