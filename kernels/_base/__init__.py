"""The types that every layer shares, and torch's private API."""
