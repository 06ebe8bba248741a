"""Marks the tables of our layers, so that optimizers can tell them from other variables."""

import dataclasses
import warnings
import weakref
from collections.abc import Iterable, Sequence

from keras_opt._backend import sparse
from keras_opt._backend.sparse_rows import TABLE_MARK, Rows
from keras_opt._kernels.update import Gradient
from keras_opt._types import KerasOptimizer, Variable


class _Users(weakref.WeakValueDictionary[int, KerasOptimizer]):
    """The optimizers that train a table, by id. A copy of a table starts with none."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Users, ()


@dataclasses.dataclass
class _Mark:
    name: str
    is_split: bool
    masks_zero: bool
    has_warned: bool = False
    # Resizing a table must reach them.
    users: _Users = dataclasses.field(default_factory=_Users)


_all: "weakref.WeakValueDictionary[int, Variable]" = weakref.WeakValueDictionary()


def mark(variable: Variable, name: str, is_split: bool, masks_zero: bool) -> None:
    _all[id(variable)] = variable
    setattr(variable, TABLE_MARK, _Mark(name, is_split, masks_zero))
    sparse.note_new_table()


def _mark_of(variable: Variable) -> _Mark | None:
    return getattr(variable, TABLE_MARK, None)


def exist() -> bool:
    return bool(_all)


def is_table(variable: Variable) -> bool:
    return _mark_of(variable) is not None


def name_of(variable: Variable) -> str | None:
    """A table's name in its `EmbeddingTables`, or that of its `SparseEmbedding`."""
    found = _mark_of(variable)
    return found.name if found else None


def may_have_grown(old: Variable, new: Variable) -> bool:
    """Whether `new` can be the table `old` in another model, with rows added."""
    is_alike = is_table(old) and name_of(old) == name_of(new) and old.dtype == new.dtype
    return is_alike and old.shape[1] == new.shape[1] and old.shape[0] <= new.shape[0]


def is_split(variable: Variable) -> bool:
    """Whether it has a fast and a slow half."""
    found = _mark_of(variable)
    return found is not None and found.is_split


def frozen() -> list[Variable]:
    """Every table of this process that is not trainable."""
    return [table for table in list(_all.values()) if not table.trainable]


def none_found() -> ValueError:
    return ValueError(
        "SparseDense found no table for `sparse`. Use keras_opt.layers.SparseEmbedding or "
        "EmbeddingTables in place of keras.layers.Embedding, or call `keras_opt.sparsify`."
    )


def note_user(variables: Iterable[Variable], optimizer: KerasOptimizer) -> None:
    for found in filter(None, map(_mark_of, variables)):
        found.users[id(optimizer)] = optimizer


def users_of(table: Variable) -> list[KerasOptimizer]:
    found = _mark_of(table)
    return list(found.users.values()) if found else []


def warn_of_dense_gradients(variables: Sequence[Variable], gradients: Sequence[Gradient]) -> None:
    for variable, gradient in zip(variables, gradients, strict=True):
        if gradient is None or type(gradient) is Rows:
            continue
        found = _mark_of(variable)
        if found and not found.has_warned:
            found.has_warned = True
            warnings.warn(
                f"The gradient of the table '{variable.path}' is dense, so each step processes the "
                "whole table. The results are still correct. This happens if the table is tied to "
                "another layer or regularized, if the lookup is inside remat, scan, cond, vmap or "
                "a jit other than the step's, or if something changes the gradient before the "
                "optimizer gets it. Under mixed_float16, Keras's loss scaler does that: use "
                "keras_opt.FP16Optimizer instead.",
                stacklevel=2,
            )
