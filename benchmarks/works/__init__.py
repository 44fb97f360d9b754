"""What is measured: one kind of work to a file, with its peers and its check."""
