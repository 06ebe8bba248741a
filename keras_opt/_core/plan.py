"""A nesting laid flat, once, when it is built."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from keras_opt import _keras
from keras_opt._backend import kernels, shards, tensors
from keras_opt._backend.selection import Site
from keras_opt._core import blockwise, native
from keras_opt._core.latch import Latch
from keras_opt._core.passes import KEEP, MasterUse, Member, Stage
from keras_opt._core.scalars import Flag, Scalar
from keras_opt._keras import Variable

if TYPE_CHECKING:
    from keras_opt._core.rule import Rule


class Scaler(Protocol):
    """A dynamic loss scale. It is in no chain, which is why its place in a nesting is no matter."""

    def _scale(self) -> Scalar: ...

    def _judge(self, is_finite: Flag, is_admitted: Flag) -> Flag:
        """Moves the scale, and returns whether it has reached its minimum."""


@dataclasses.dataclass(frozen=True)
class Chain:
    """One rule or stock optimizer, its variables, and its wrappers from the inside out."""

    rule: "Rule | None"
    stock: _keras.Optimizer | None
    members: Sequence[Member]
    overwritten: Sequence[Variable]  # those whose "gradient" is their next value
    stages: tuple[Stage, ...] = ()
    joint_clip: Any = None  # the level whose `global_clipnorm` spans this chain and others

    @property
    def masters(self) -> MasterUse:
        has_master = any(member.master is not None for member in self.members)
        return MasterUse.CHECKED if has_master else MasterUse.NONE


class Route:
    """A chain, and where its variables stand in the plan's."""

    def __init__(self, chain: Chain, positions: dict[int, int]) -> None:
        self.chain = chain
        self.masters = chain.masters
        # Made once, since with many small tensors it would be much of each eager step.
        self.dense_outline = native.outline(chain.members, chain.stages, has_slots=True)
        self.variables = [member.variable for member in chain.members]
        self.is_sharded = any(map(shards.split_axes, self.variables))
        self.sources = [positions[id(variable)] for variable in self.variables]
        self.overwritten_sources = [positions[id(variable)] for variable in chain.overwritten]
        formula = chain.rule._formula() if chain.rule else KEEP
        limit = blockwise.beyond_reach(formula, chain.members)
        if self.is_sharded:
            limit = "Pallas takes no variable that is split over devices"
        self.site = Site(kernels, self.variables, formula.kernel, limit)


@dataclasses.dataclass
class Plan:
    variables: list[Variable]
    chains: Sequence[Chain]
    scaler: Scaler | None
    scaler_latch: Latch | None
    latches: Sequence[Latch]
    norm: Variable | None  # where the gradient's norm goes when a step measures it
    scaler_state: Sequence[Variable]

    def __post_init__(self) -> None:
        self.positions = {id(variable): i for i, variable in enumerate(self.variables)}
        self.all_positions = list(self.positions.values())
        # A custom loop may also name a variable by the framework's own object.
        for i, variable in enumerate(self.variables):
            self.positions.update((id(alias), i) for alias in tensors.aliases(variable))
        self.shapes = [tuple(variable.shape) for variable in self.variables]
        self.routes = [Route(chain, self.positions) for chain in self.chains]
        is_double = any(variable.dtype == "float64" for variable in self.variables)
        self.dtype = "float64" if is_double else "float32"
