"""Schedules for the learning rate, or for any other setting."""

from keras_opt._arguments.warmup_stable_decay import WarmupStableDecay

__all__ = ["WarmupStableDecay"]
