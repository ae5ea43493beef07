"""Diagnostics that return reports: a model's benchmark, and the check of an installation."""
