"""Checkpoints of torch's optimizers, in both directions."""
