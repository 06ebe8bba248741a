"""Writes docs/reference.md from the docstrings.

A docstring is paragraphs. An indented one is a formula, one that starts with `>>>` is an example,
and one that starts with a line such as `Args:` or `State:` is a section.
"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

import keras_opt as ko
from keras_opt import _rules, _wrappers
from keras_opt._base.base_rule import BaseRule
from keras_opt._base.optimizer import Optimizer

PAGE = Path(__file__).with_name("reference.md")
WIDTH = 100

PUBLIC = {
    f"{module.__name__}.{name}".replace("keras_opt", "ko"): getattr(module, name)
    for module in (ko, ko.layers, ko.callbacks, ko.interop)
    for name in module.__all__
    if callable(getattr(module, name))
}
CHAPTERS = {"Rules": BaseRule, "Wrappers": Optimizer, "Layers": keras.Layer}  # the first that fits
SHARED_MEMBERS = [
    "apply",
    "stateless_apply",
    "stateless_scale_loss",
    "averaged",
    "assign_average",
    "loss_scale",
    "skipped_steps",
    "gradient_norm",
    "variables",
    "finalize_variable_values",
]
INTRODUCTION = """\
# Reference

<!-- Written by `make docs`. Edit the docstrings, not this page. -->

The examples assume `import keras, numpy as np, keras_opt as ko`."""


@dataclasses.dataclass(frozen=True)
class Paragraph:
    kind: str  # "prose", "formula", "example", or a section's title
    text: str


def paragraphs(docstring: str) -> Iterator[Paragraph]:
    for text in inspect.cleandoc(docstring).split("\n\n"):
        if section := re.fullmatch(r"([A-Z][a-z ]+):\n( .*)", text, re.DOTALL):
            yield Paragraph(section[1], textwrap.dedent(section[2]))
        elif text.startswith(" "):
            yield Paragraph("formula", textwrap.dedent(text))
        else:
            yield Paragraph("example" if text.startswith(">>>") else "prose", text)


def entries(section: str) -> dict[str, str]:
    """The arguments that a section names, and what it says of each."""
    return dict(" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n(?! )", section))


def parameters(function: Any) -> list[inspect.Parameter]:
    is_constructed = inspect.isclass(function) and not issubclass(function, tuple)
    found = inspect.signature(function.__init__ if is_constructed else function).parameters
    return [p.replace(annotation=p.empty) for p in found.values() if p.name != "self"]


def _signature(name: str, item: Any) -> str:
    # A wrapper takes **kwargs only to refuse them with advice.
    shown = [p for p in parameters(item) if p.kind != p.VAR_KEYWORD or "**kwargs" in item.__doc__]
    line = f"{name}{inspect.Signature(shown)}".replace("'", '"')
    return textwrap.fill(line, WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def _markdown(paragraph: Paragraph) -> str:
    kind, text = paragraph.kind, paragraph.text
    if kind == "prose":
        return text
    if kind in ("formula", "example"):
        return f"```{'pycon' if kind == 'example' else 'text'}\n{text}\n```"
    if kind in ("Args", "Call arguments"):
        return _table("argument" if kind == "Args" else "call argument", entries(text))
    return f"**{kind}:** {text}"


def _table(title: str, rows: dict[str, str]) -> str:
    lines = (f"| `{name}` | {meaning} |" for name, meaning in rows.items())
    return "\n".join([f"| {title} | meaning |", "|---|---|", *lines])


def _shared_members() -> str:
    rows = {}
    for name in SHARED_MEMBERS:
        member = getattr(Optimizer, name)
        if callable(member):
            name += f"({', '.join(map(str, parameters(member)))})"
        rows[name] = " ".join(member.__doc__.split())
    return _table("member", rows)


def _operation(name: str) -> str:
    function = getattr(ko.ops, name)
    summary, *rest = map(_markdown, paragraphs(function.__doc__))
    return "\n\n".join([f"`ops.{' '.join(_signature(name, function).split())}`: {summary}", *rest])


def _chapter_of(item: Any) -> str:
    bases = getattr(item, "__mro__", ())
    return next((title for title, base in CHAPTERS.items() if base in bases), "Helpers")


def _chapters() -> dict[str, dict[str, Any]]:
    """In each chapter, classes that others build on come first."""
    chapters: dict[str, dict[str, Any]] = {title: {} for title in (*CHAPTERS, "Helpers")}
    for name, item in sorted(PUBLIC.items(), key=lambda pair: len(public_bases(pair[1]))):
        chapters[_chapter_of(item)][name] = item
    return chapters


def public_bases(item: Any) -> list[type]:
    return [base for base in getattr(item, "__mro__", ())[1:] if base in PUBLIC.values()]


def page() -> str:
    chapters, prefaces = _chapters(), {"Rules": _rules.__doc__, "Wrappers": _wrappers.__doc__}
    contents = (
        f"- [{title}](#{title.lower()}): "
        + ", ".join(f"[`{item.__name__}`](#{item.__name__.lower()})" for item in items.values())
        for title, items in chapters.items()
    )
    parts = [
        INTRODUCTION,
        "\n".join([*contents, "- [Operations](#operations)"]),
        "## Every optimizer",
    ]
    parts += ["Use these on the outermost optimizer of a nesting.", _shared_members()]
    for title, items in chapters.items():
        parts.append(f"## {title}")
        parts += map(_markdown, paragraphs(prefaces[title])) if title in prefaces else ()
        for name, item in items.items():
            summary, *rest = map(_markdown, paragraphs(item.__doc__))
            parts += [f"### {item.__name__}", summary, f"```text\n{_signature(name, item)}\n```"]
            parts += rest
    parts += ["## Operations", ko.ops.__doc__, *map(_operation, ko.ops.__all__)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
