"""The search for the fastest graph within an AP budget."""
