"""One file for each callback."""
