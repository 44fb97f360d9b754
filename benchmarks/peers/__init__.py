"""The same work in plain torch, written to be fast."""
