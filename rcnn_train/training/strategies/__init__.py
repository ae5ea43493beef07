"""The stages in which each architecture is trained."""
