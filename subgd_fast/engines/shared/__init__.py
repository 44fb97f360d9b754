"""The shared-base engine: many tasks in one batch, through one copy of the frozen weights."""
