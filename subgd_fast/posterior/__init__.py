"""The subspace as a Gaussian prior: the most probable task in it, and how sure that is."""
