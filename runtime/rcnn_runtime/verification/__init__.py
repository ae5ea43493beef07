"""Comparisons of one form of a model with another."""
