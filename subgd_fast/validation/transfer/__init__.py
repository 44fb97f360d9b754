"""The parts of the suite on shared representations."""
