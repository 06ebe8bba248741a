"""One chain's way through one step. `step.run` moves all lanes forward together."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from keras_opt import _keras
from keras_opt._backend import ops, sparse, tensors
from keras_opt._backend.common import Rows
from keras_opt._core import blockwise, native, norms, reference, sharded, tables
from keras_opt._core.gradients import densified
from keras_opt._core.passes import KEEP, Controls, MasterUse, Member, Pass, Stage
from keras_opt._core.plan import Route
from keras_opt._core.scalars import (
    Flag,
    Scalar,
    advance,
    both,
    dtype_of,
    entries,
    is_known,
    real,
    select,
)
from keras_opt._keras import Tensor


class Lane:
    def __init__(
        self, route: Route, gradients: list[Any], dtype: str, static_scale: float | None
    ) -> None:
        self.route, self.chain, self.dtype = route, route.chain, dtype
        self.static_scale = static_scale
        self.gradients = [gradients[i] for i in route.sources]
        self.overwrites = [gradients[i] for i in route.overwritten_sources]
        self.path: Any = reference
        if chosen := route.site.route():
            self.path = blockwise.Path(chosen.pallas) if chosen.pallas else native
            if route.is_sharded:
                self.path = sharded
        self.go: Flag = True  # the call is not skipped
        self.updates: Flag = True  # nor does it only accumulate
        self.unscale: Scalar = 1.0
        self.factors: Scalar = 1.0  # unscaling and clipping together
        self.is_measured = False
        self._squares: Tensor | None = None

    def squares(self) -> Tensor | None:
        """The read pass, made at most once. None if there is no gradient."""
        if not self.is_measured and any(g is not None for g in self.gradients):
            self._squares = self._measure()
        self.is_measured = True
        return self._squares

    def _measure(self) -> Tensor:
        return self.path.measure(self.chain.members, self.gradients, self.dtype)

    def accumulate(self, go: Flag, unscale: Scalar) -> None:
        self.go = self.updates = go
        self.unscale = self.factors = unscale

    def clip(self, squares: norms.Squares, limit: float) -> None:
        self.factors = norms.clipped(self.factors, squares, limit)

    def begin(self) -> None:
        """All that must happen before the wrappers' clocks move."""
        raise NotImplementedError

    def finish(self, controls: dict[int, Controls]) -> None:
        raise NotImplementedError

    def _seeds(self) -> list[Flag]:
        return [both(self.updates, stage.clock._seed_is_due()) for stage in self.chain.stages]

    def _keep(
        self,
        members: Sequence[Member],
        stages: Sequence[tuple[Stage, Controls]],
        turns: Tensor,
        masters: MasterUse,
    ) -> None:
        """A pass with no rule, if it could do anything."""
        busy = [(s, c) for s, c in stages if not all(is_known(x) and not x for x in c)]
        if members and (busy or masters != MasterUse.NONE):
            nothing = [None] * len(self.chain.members)
            work = Pass(KEEP, members, nothing, turns, False, self.dtype, masters, stages=busy)
            if rule := self.chain.rule:  # its members point into these
                work = dataclasses.replace(work, settings=rule._settings())
            self.path.update(work)

    def _seeding(self, seeds: Sequence[Flag]) -> list[tuple[Stage, Controls]]:
        return [(s, (seed, 0.0, False)) for s, seed in zip(self.chain.stages, seeds, strict=True)]

    def _steered(self, controls: dict[int, Controls]) -> list[tuple[Stage, Controls]]:
        return [(stage, controls[id(stage.clock)]) for stage in self.chain.stages]


class RuleLane(Lane):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert self.chain.rule is not None
        self.rule = self.chain.rule
        self.formula = self.rule._formula()
        self.takes_part: Tensor | None = None  # with accumulation: 1 or 0 for each variable
        kinds = set(map(type, self.gradients))
        self.has_all = type(None) not in kinds
        if self.formula.is_row_wise:
            tables.warn_of_dense_gradients(self.route.variables, self.gradients)
        elif Rows in kinds:
            self.gradients = [
                densified(g, member) if type(g) is Rows else g
                for g, member in zip(self.gradients, self.chain.members, strict=True)
            ]

    def _given(self, like: Tensor) -> Any:
        """1 for each variable that has a gradient."""
        if self.has_all:
            return 1
        return tensors.constant([int(g is not None) for g in self.gradients], dtype_of(like), like)

    def _measure(self) -> Tensor:
        accumulator = self.rule._state.accumulator
        if accumulator is None or self.takes_part is None:
            return super()._measure()
        # A sum is cleared by the first gradient after it was used, so others may be stale.
        squares = self.path.measure(self.chain.members, accumulator.sums(), self.dtype)
        return select(self.takes_part > 0, squares, 0.0)

    def accumulate(self, go: Flag, unscale: Scalar) -> None:
        super().accumulate(go, unscale)
        self.rate = self.rule._current_rate()  # before the counter that a schedule reads moves
        calls = advance(_keras.call_counter(self.rule), go)
        accumulator = self.rule._accumulator()
        if accumulator is None:
            return
        self.updates = both(go, calls % accumulator.steps == 0)
        self.takes_part = accumulator.add(
            self.path, self.gradients, go, self.updates, unscale, self.dtype
        )
        self.gradients = accumulator.gradients() if self.updates is not False else []
        self.unscale = self.factors = 1 / accumulator.steps
        self.is_measured, self._squares = False, None

    def begin(self) -> None:
        self.seeds = self._seeds()
        for k, (variable, value) in enumerate(
            zip(self.chain.overwritten, self.overwrites, strict=True)
        ):
            self._overwrite(k, variable, value)

    def _overwrite(self, k: int, variable: _keras.Variable, value: Tensor | None) -> None:
        if value is None:
            return
        value = ops.cast(value, variable.dtype)
        if accumulator := self.rule._accumulator():
            value = accumulator.largest(k, value, self.go, self.updates)
        tensors.write(variable, select(self.updates, value, tensors.read(variable)))

    def finish(self, controls: dict[int, Controls]) -> None:
        members = self.chain.members
        if self.updates is False or not members:
            return
        turns = self._count_steps()
        work = Pass(
            self.formula,
            members,
            self.gradients,
            turns,
            is_certain=self.updates is True and self.takes_part is None,
            dtype=self.dtype,
            masters=self.route.masters,
            rate=self.rate,
            factors=self.factors,
            clip_value=self.rule.clipvalue,
            settings=self.rule._settings(),
            goes=self.updates if self.takes_part is None else None,
        )
        constrained = [members[i] for i in _keras.constrained(self.route.variables)]
        # The wrappers get a pass of their own where something must come between, or the rule
        # visits only some rows.
        apart = members if self.formula.is_row_wise else constrained
        if not self.chain.stages:
            apart = []
        steered = self._steered(controls)
        if len(apart) < len(members):
            together = [m for m in members if m.variable.constraint is None] if apart else members
            seeded = [
                (stage, c if seed is False else (seed, c[1], c[2]))
                for (stage, c), seed in zip(steered, self.seeds, strict=True)
            ]
            is_usual = self.has_all and not apart and not self.formula.is_row_wise
            outline = self.route.dense_outline if is_usual else None
            self.path.update(
                dataclasses.replace(work, members=together, stages=seeded, dense_outline=outline)
            )
        if apart:
            self._keep(apart, self._seeding(self.seeds), turns, work.masters)
            self.path.update(dataclasses.replace(work, members=apart))
        self._constrain(constrained, work)
        self._keep(apart, steered, turns, work.masters)

    def _count_steps(self) -> Tensor:
        """Advances the count of each variable that takes part, and returns the pass's turns."""
        counts = self.rule._state.steps
        steps = tensors.read(counts)
        if self.takes_part is not None:
            steps = steps + self.takes_part
            tensors.write(counts, steps)
            return steps * self.takes_part
        stepped = steps + self._given(steps)
        tensors.write(counts, select(self.updates, stepped, steps))
        return select(self.updates, stepped, 0)

    def _constrain(self, members: Sequence[Member], work: Pass) -> None:
        turns = entries(work.turns) if members and not work.is_certain else None
        for member in members:
            if self.gradients[member.index] is not None:
                has_turn = True if turns is None else turns[member.index] > 0
                if has_turn is not False:
                    _constrain(member, has_turn)


def _constrain(member: Member, has_turn: Flag) -> None:
    w = member.variable.constraint(ops.cast(tensors.read(member.weights[-1]), member.wide))
    for variable in reversed(member.weights):
        # Not under a conditional, for which torch would have to wait for its device.
        tensors.write(
            variable, select(has_turn, ops.cast(w, variable.dtype), tensors.read(variable))
        )


class StockLane(Lane):
    """A stock optimizer is one opaque link: it gets true gradients through its own `apply`."""

    def begin(self) -> None:
        stock, members, masters = self.chain.stock, self.chain.members, self.route.masters
        if self.go is False:
            return
        if members:
            ones = tensors.constant([1] * len(members), "int32", tensors.read(members[0].variable))
            self.turns = select(self.go, ones, 0)
            self._keep(members, self._seeding(self._seeds()), self.turns, masters)

        gradients = [
            self._true_gradient(*pair) for pair in zip(self.gradients, members, strict=True)
        ]
        pairs = list(zip(gradients, (member.weights[-1] for member in members), strict=True))
        pairs += zip(self.overwrites, self.chain.overwritten, strict=True)
        given = [pair for pair in pairs if pair[0] is not None]
        before = self._updates_so_far()
        if not given:
            advance(_keras.call_counter(_innermost(stock)), self.go)
        else:
            # MultiOptimizer insists on all its variables; the others warn about each None.
            passed = pairs if hasattr(stock, "optimizers") else given
            tensors.apply_stock(self.go, stock, [g for g, _ in passed], [v for _, v in passed])
        # It may have accumulated, or skipped the step itself.
        self.updates = self._updates_so_far() != before

    def _updates_so_far(self) -> Scalar:
        stock = _innermost(self.chain.stock)
        parts = getattr(stock, "optimizers", None) or [stock]
        return sum(
            tensors.known(tensors.read(_keras.call_counter(part)))
            // (part.gradient_accumulation_steps or 1)
            for part in map(_innermost, parts)
        )

    def _true_gradient(self, gradient: Any, member: Member) -> Any:
        if gradient is None:
            return None
        if type(gradient) is Rows:
            rows = gradient._replace(values=self._true_values(gradient.values, member))
            kept = sparse.sparse_for_stock(rows, member.shape)
            return (
                ops.cast(densified(rows, member), member.weights[-1].dtype)
                if kept is None
                else kept
            )
        return self._true_values(gradient, member)

    def _true_values(self, values: Tensor, member: Member) -> Tensor:
        # It divides by its own `loss_scale_factor` itself.
        factor = self.factors * (self.static_scale or 1.0)
        if not (is_known(factor) and factor == 1):
            values = ops.cast(values, member.wide) * real(factor, member.wide)
        return ops.cast(values, member.weights[-1].dtype)

    def finish(self, controls: dict[int, Controls]) -> None:
        if self.go is not False and self.chain.members:
            masters = MasterUse.TRUSTED if self.route.masters else MasterUse.NONE
            self._keep(self.chain.members, self._steered(controls), self.turns, masters)


def _innermost(stock: _keras.Optimizer) -> _keras.Optimizer:
    """The optimizer whose counter moves. SparseDense's own stands still."""
    inner = getattr(stock, "inner_optimizer", None) or getattr(stock, "dense", None)
    return stock if inner is None else _innermost(inner)
