"""Embedding tables: the layers, their data, and what changes, copies or serves them."""
