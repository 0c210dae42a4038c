"""Clean tokens that come back in later batches, which need not run again."""
