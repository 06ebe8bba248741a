"""The optimizer classes: a thin Keras shell, and the bases of rules and wrappers."""
