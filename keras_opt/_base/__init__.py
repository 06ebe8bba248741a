"""The base classes of the optimizers, with their arguments, state, saving and loading."""
