"""Readers, one per format. Opening reads only headers; values are read a range at a time."""
