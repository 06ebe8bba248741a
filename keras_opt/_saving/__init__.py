"""Snapshots of state: the file format, and the one way in which state is restored."""
