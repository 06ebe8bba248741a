"""A no-op `checkpoints` module for JAX and torch, which have no `tf.train.Checkpoint`."""


def track(*arguments: object) -> None:
    pass


def track_backups(*arguments: object) -> None:
    pass


def track_text(*arguments: object) -> None:
    pass


def untrack_list(*arguments: object) -> None:
    pass
