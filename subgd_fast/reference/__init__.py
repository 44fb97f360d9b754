"""Every op once, in plain torch, reading like its equation."""
