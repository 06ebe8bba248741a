"""Compiles, caches and loads native code. It knows nothing of Keras."""
