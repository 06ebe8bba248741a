"""Adapts our docstrings and constructors for mkdocstrings, which reads the source statically."""

import inspect
import re
from typing import Any

import griffe

import keras_opt

DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class Examples(griffe.Extension):
    """Marks each doctest as code. Markdown would take `>>>` for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


class GeneratedConstructors(griffe.Extension):
    """Adds the constructors that the optimizers generate from their declared arguments."""

    def on_class_members(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        public = getattr(
            keras_opt.optimizers if "._twins." in cls.path else keras_opt, cls.name, None
        )
        if signature := getattr(public.__init__, "__signature__", None):
            parameters = griffe.Parameters(*map(as_griffe, signature.parameters.values()))
            cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))


def as_griffe(parameter: inspect.Parameter) -> griffe.Parameter:
    return griffe.Parameter(
        parameter.name,
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default=None if parameter.default is parameter.empty else repr(parameter.default),
    )
