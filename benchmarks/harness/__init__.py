"""How a benchmark is checked, timed and reported."""
