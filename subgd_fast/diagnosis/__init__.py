"""Whether a subspace will help, before anyone relies on it."""
