"""Optimizers that take the place of a torch.optim one."""
