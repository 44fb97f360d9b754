"""Deciding for certain whether a model and a loss are ones that a native engine knows."""
