"""A base and a subspace that are learned together: every task is θ₀ + A z, with z ~ N(0, I)."""
