"""Stands in for `checkpoints` on the backends that have no checkpoints of their own to serve."""


def track(*arguments: object) -> None:
    pass


def track_parked(*arguments: object) -> None:
    pass


def track_text(*arguments: object) -> None:
    pass
