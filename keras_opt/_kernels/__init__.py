"""The two passes over memory, measuring and updating, on each of the paths that run them."""
