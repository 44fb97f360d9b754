"""Running one model and one loss at the weights of many tasks."""
