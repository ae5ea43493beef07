"""The backends that need no torch."""
