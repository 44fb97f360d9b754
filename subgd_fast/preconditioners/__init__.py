"""Other linear maps of the gradient than a subspace's, for `adapt`, `tune` and any optimizer."""
