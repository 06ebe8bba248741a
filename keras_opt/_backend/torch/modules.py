"""What the parameters of torch's own modules are."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import nn

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_RECURRENT = nn.RNNBase, nn.RNNCellBase


class Description(NamedTuple):
    kind: Literal["kernel", "table", "scale"]
    output_axis: int = 0  # of a kernel. All its other axes are inputs
    pieces: int = 1  # separate matrices along that axis


def describe(module: nn.Module) -> dict[int, Description]:
    """By the parameter's id. It leaves out those of modules that it does not know."""
    found = [
        (id(parameter), description)
        for each in module.modules()
        for name, parameter in each.named_parameters(recurse=False)
        for description in (_describe(each, name, len(parameter)) if parameter.ndim > 1 else ())
    ]
    return dict(sorted(found, key=lambda pair: pair[1].kind == "table"))  # if tied, a table


def is_projection(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED))


def _describe(module: nn.Module, name: str, rows: int) -> Iterator[Description]:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        yield Description("table")
    elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
        yield Description("scale")
    elif isinstance(module, nn.MultiheadAttention) and name.endswith("proj_weight"):
        yield Description("kernel", pieces=3 if name == "in_proj_weight" else 1)
    elif isinstance(module, _RECURRENT) and name.startswith("weight_"):
        yield Description("kernel", pieces=max(1, rows // module.hidden_size))
    elif name == "weight" and isinstance(module, _TRANSPOSED):
        if module.groups == 1:  # groups would split its inputs
            yield Description("kernel", output_axis=1)
    elif name == "weight" and is_projection(module):
        yield Description("kernel", pieces=getattr(module, "groups", 1))
