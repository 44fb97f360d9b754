"""What is measured: one workload to a file, with its peers and its check."""
