"""Learned starts and learned steps, to begin SubGD from or to compare it with."""
