"""Copies a model with its weights, and without its optimizer."""

import tempfile
from collections.abc import Callable, Iterable
from typing import TypeAlias

import keras
import numpy as np

from keras_opt import _keras
from keras_opt._tables.base import TableLayer
from keras_opt._tables.specs import Bags
from keras_opt._tables.stored import StoredTable

RowSource: TypeAlias = Callable[[StoredTable], Iterable[np.ndarray]]


def copy_of(model: object, rows_of: RowSource = StoredTable.as_floats) -> keras.Model:
    """Copies `model`. `rows_of` returns the rows to put in the copy of each keras_opt table."""
    if not isinstance(model, keras.Model) or not model.built:
        raise ValueError(
            "`model` must be a Keras model that has been built, or called once. Received: "
            f"{'an unbuilt' if isinstance(model, keras.Model) else 'a'} {type(model).__name__}."
        )
    _keras.sync_state(model)
    made: dict[int, tuple[keras.Layer, keras.Layer]] = {}
    # A config refers to classes by name, and the user may not have registered them.
    classes = {type(x).__name__: type(x) for x in _keras.sublayers(model)}
    with keras.saving.custom_object_scope(classes):
        copy = _copied(model, made)
    _check_no_table_is_kept(copy)
    for outer, outer_copy in made.values():
        if not _keras.is_graph(outer):
            _copy_weights(outer, outer_copy, rows_of)
    return copy


def tables_in(layers: Iterable[keras.Layer]) -> list[StoredTable]:
    return [
        x for each in layers if isinstance(each, TableLayer) for x in each._held.tables.values()
    ]


def _check_no_table_is_kept(copy: keras.Model) -> None:
    layers = _keras.sublayers(copy)
    held = {id(x): layer for layer in layers for x in vars(layer).values()}
    for table in tables_in(layers):
        early, table.decoded_too_early = table.decoded_too_early, []
        if keepers := [held[id(x)] for x in early if id(x) in held]:
            raise ValueError(
                f"'{keepers[0].name}' keeps the table '{table.values.path}' in an attribute, so it "
                "cannot be quantized to int8. Read the table in `call`, or leave `quantize` out."
            )


def _copied(layer: keras.Layer, made: dict[int, tuple[keras.Layer, keras.Layer]]) -> keras.Layer:
    if not layer.variables and not isinstance(layer, keras.Model):
        return layer  # shared, not copied, so that a `Lambda` needs no config
    if id(layer) not in made:
        if _keras.is_graph(layer):
            copy = keras.models.clone_model(layer, clone_function=lambda x: _copied(x, made))
            copy = _with_plain_inputs(copy)
        else:
            copy = _from_config(layer)
        made[id(layer)] = layer, copy
    return made[id(layer)][1]


def _with_plain_inputs(model: keras.Model) -> keras.Model:
    """Replaces `Bags` inputs with tuples, so that an exported model does not need this package."""
    if isinstance(model, keras.Sequential):
        return model
    inputs = keras.tree.traverse(
        lambda x: tuple(x) if isinstance(x, Bags) else None, model.input, top_down=True
    )
    return keras.Model(inputs, model.output, name=model.name)


def _from_config(layer: keras.Layer) -> keras.Layer:
    try:
        copy = type(layer).from_config(layer.get_config())
    except (NotImplementedError, TypeError) as error:
        raise _cannot_copy(layer, str(error).strip().partition("\n")[0]) from error
    if isinstance(layer, keras.Model) and (built_with := layer.get_build_config()):
        copy.build_from_config(built_with)
    return copy


def _cannot_copy(layer: keras.Layer, reason: str) -> ValueError:
    return ValueError(
        f"'{layer.name}' cannot be copied from its config: {reason} Give {type(layer).__name__} a "
        "`get_config` and a `from_config` that create new layers, as saving also requires."
    )


def _copy_weights(outer: keras.Layer, outer_copy: keras.Layer, rows_of: RowSource) -> None:
    layers, copies = _keras.sublayers(outer), _keras.sublayers(outer_copy)
    if list(map(type, layers)) != list(map(type, copies)):
        raise _cannot_copy(outer, "the copy's layers differ from the original's.")
    for layer, copy in zip(layers, copies, strict=True):
        if layer is copy and layer.variables:
            raise _cannot_copy(
                outer, f"the copy shares the layer '{layer.name}' with the original."
            )
        if layer.built and not copy.built and not isinstance(layer, keras.Model):
            copy.build_from_config(layer.get_build_config())
        if isinstance(layer, TableLayer) and layer.built:
            copy.build()  # a layer built by a direct `build()` call has no build config
        copy.built = layer.built
        if isinstance(layer, TableLayer) and layer._is_plain():
            pairs = zip(layer._held.tables.values(), copy._held.tables.values(), strict=True)
            for table, own in pairs:
                own.fill(rows_of(table))
        else:
            store: dict[str, object] = {}
            layer.save_own_variables(store)
            # Go through NumPy: on JAX, a later step would delete a buffer that both layers shared.
            copy.load_own_variables({k: keras.ops.convert_to_numpy(x) for k, x in store.items()})
        if layer is not copy and hasattr(layer, "save_assets"):  # such as a vocabulary
            with tempfile.TemporaryDirectory() as folder:
                layer.save_assets(folder)
                copy.load_assets(folder)
