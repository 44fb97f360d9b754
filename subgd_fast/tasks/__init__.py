"""The data of many tasks: read and checked once, then handed out in batches."""
