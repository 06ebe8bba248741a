"""What one step decides: whether it runs, its clipping, its counts and what wrappers do."""
