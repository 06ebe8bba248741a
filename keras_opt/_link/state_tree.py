"""State trees, which Orbax saves. Keras matches them by path, and skips what it does not find."""

import collections
import functools
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import keras

from keras_opt import _checks
from keras_opt._backend import tensors
from keras_opt._link.training import Method
from keras_opt._optimizer.nesting import Nesting, link
from keras_opt._saving.format import BACKUP, Mismatch
from keras_opt._saving.restore import restore
from keras_opt._saving.snapshot import Snapshot

Tree: TypeAlias = dict[str, Any]

_OF_OPTIMIZER = "optimizer_variables"


def get_state_tree(model: keras.Model, plain: Method, value_format: str = "backend_tensor") -> Tree:
    """Adds the training weights while an average is swapped in, since a resumed run needs them."""
    (nesting := Nesting(getattr(model, "optimizer", None))).settle()
    tree = plain(value_format)
    convert = keras.ops.convert_to_numpy if value_format == "numpy_array" else tensors.as_tensor
    for state in nesting.states:
        for variable in state.probe.stateless_variables if state.probe else ():
            *scopes, name = variable.path.split("/")
            del functools.reduce(operator.getitem, scopes, tree[_OF_OPTIMIZER])[name]
        for i, backup in (state.average.backups if state.average else {}).items():
            own = tree[_OF_OPTIMIZER].setdefault(state.optimizer.name, {})
            own[f"{BACKUP}{i}"] = convert(backup)
    return tree


def set_state_tree(model: keras.Model, plain: Method, state_tree: Tree) -> None:
    nesting = Nesting(getattr(model, "optimizer", None))
    if not nesting.states or _OF_OPTIMIZER not in state_tree:
        return plain(state_tree)
    link(model)
    others = {name: part for name, part in state_tree.items() if name != _OF_OPTIMIZER}
    trained = _flattened(state_tree.get("trainable_variables", {}))
    if trained and trained.keys() != {variable.path for variable in model.trainable_variables}:
        paths = sorted(trained.keys() ^ {variable.path for variable in model.trainable_variables})
        raise ValueError(
            f"Only one of the model and the state tree trains {_checks.listed(paths)}. Give the "
            "layers the names that they had when the tree was made, and freeze the same layers. "
            f"To set only the weights whose paths match, leave '{_OF_OPTIMIZER}' out of the tree."
        )

    saved = _under_our_names(_flattened(state_tree[_OF_OPTIMIZER]), nesting)
    was_built = any(len(keras.ops.shape(value)) for value in saved.values())
    if was_built and not nesting.outermost.built:
        nesting.outermost.build(model.trainable_variables)
    variables = {_tail(variable.path): variable for variable in nesting.outermost.variables}
    slots = {
        key for key, value in saved.items() if len(keras.ops.shape(value)) and BACKUP not in key
    }
    if was_built and (odd := slots ^ {key for key, v in variables.items() if v.ndim}):
        problem = f"only one of the optimizer and the state tree has {_checks.listed(sorted(odd))}"
        raise Mismatch(nesting.states[0].kind, problem)
    plain(others)
    restore((state, Snapshot({}, is_built=False, period=state.period)) for state in nesting.states)
    for key in (key for key in variables if key in saved):
        tensors.assign(variables[key], tensors.copy(tensors.as_tensor(saved[key])))
    for state in nesting.states:
        if average := state.average:
            keys = {i: f"{state.optimizer.name}/{BACKUP}{i}" for i in range(len(state.parameters))}
            own = {i: tensors.as_tensor(saved[key]) for i, key in keys.items() if key in saved}
            average.set_backups({i: tensors.copy(backup) for i, backup in own.items()})
        if trained:
            state.take_weights_as_they_are()


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    flat: Tree = {}
    for key, x in tree.items():
        flat |= _flattened(x, f"{prefix}{key}/") if isinstance(x, Mapping) else {prefix + key: x}
    return flat


def _tail(path: str) -> str:
    """The optimizer's name and the variable's. What comes before depends on who built it."""
    return "/".join(path.split("/")[-2:])


def _under_our_names(saved: Tree, nesting: Nesting) -> Tree:
    """Renames `fused_adam_1` to `fused_adam`, and the like: the numbers differ between runs."""
    ours = _by_stem(optimizer.name for optimizer in nesting.optimizers)
    pairs = [_tail(path).rpartition("/")[::2] for path in saved]
    names: dict[str, str] = {}
    for stem, theirs in _by_stem(name for name, _ in pairs).items():
        if len(theirs) == len(ours[stem]):
            names.update(zip(theirs, ours[stem], strict=True))
    keys = (f"{names.get(name, name)}/{leaf}".lstrip("/") for name, leaf in pairs)
    return dict(zip(keys, saved.values(), strict=True))


def _by_stem(names: Iterable[str]) -> dict[str, list[str]]:
    """The names with each stem, in the order in which Keras numbered them."""
    found = collections.defaultdict(list)
    for name in sorted(set(names), key=lambda name: (len(name), name)):
        found[re.sub(r"_\d+$", "", name)].append(name)
    return found
