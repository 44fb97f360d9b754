"""Parameter layout, decomposition, weights and the file format."""
