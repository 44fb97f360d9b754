"""The only code that knows about tiles, pointers, instruction sets and devices."""
