"""Embedding tables: the layers, their input data, and tools to resize, copy and serve them."""
