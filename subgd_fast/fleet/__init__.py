"""Many tasks at once: finetune, adapt, tune and learn_subspace, and their results."""
