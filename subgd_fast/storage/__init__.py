"""The one safetensors container in which subspaces, fleets and representations are stored."""
