"""Keras's classic optimizers as rules. Each applies its weight decay first, as Keras does."""
