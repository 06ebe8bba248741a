"""One step of a plan, top to bottom: measure, decide, update, finish."""

import functools
from collections.abc import Sequence
from typing import Any

from keras_opt._backend import ops, tensors
from keras_opt._core import norms
from keras_opt._core.lanes import Lane, RuleLane, StockLane
from keras_opt._core.passes import Controls
from keras_opt._core.plan import Plan
from keras_opt._core.scalars import Flag, both, real, select


def run(plan: Plan, gradients: list[Any], static_scale: float | None) -> None:
    """`gradients` are checked, and in the order of the plan's variables."""
    gradients = tensors.sum_over_replicas(gradients, plan.variables)
    lanes = [
        (RuleLane if route.chain.rule else StockLane)(route, gradients, plan.dtype, static_scale)
        for route in plan.routes
    ]
    go: Flag = functools.reduce(both, [latch.admits() for latch in plan.latches], True)
    unscale, fails = 1 / (static_scale or 1.0), False
    if plan.scaler:
        unscale = 1 / real(plan.scaler._scale(), plan.dtype)
        is_finite = norms.is_finite(norms.total([lane.squares() for lane in lanes]))
        fails = plan.scaler._judge(is_finite, go)
        go = both(go, is_finite)

    for lane in lanes:
        lane.accumulate(go, unscale)
    _clip(lanes)
    _record_norm(plan, lanes)
    for lane in lanes:
        lane.begin()
    controls = _tick(lanes, plan.dtype)
    for lane in lanes:
        lane.finish(controls)

    for latch in plan.latches:
        latch.finish_step(fails if latch is plan.scaler_latch else False, plan.scaler_state)


def _clip(lanes: Sequence[Lane]) -> None:
    for lane in lanes:
        if lane.updates is False:
            continue
        if (level := lane.chain.joint_clip) is not None:
            joint = [other.squares() for other in lanes if other.chain.joint_clip is level]
            lane.clip(norms.total(joint), level.global_clipnorm)
        rule = lane.chain.rule
        if rule and rule.global_clipnorm:
            lane.clip(norms.total([lane.squares()]), rule.global_clipnorm)
        elif rule and rule.clipnorm and (squares := lane.squares()) is not None:
            lane.clip((squares[0], squares[1]), rule.clipnorm)


def _record_norm(plan: Plan, lanes: Sequence[Lane]) -> None:
    measured = [lane for lane in lanes if lane.is_measured]
    if plan.norm is None or not measured or measured[0].updates is False:
        return
    squares = norms.total([lane.squares() for lane in measured])
    norm = norms.norm(squares) * measured[0].unscale
    updates = measured[0].updates
    if updates is not True:
        norm = select(updates, norm, ops.cast(tensors.read(plan.norm), plan.dtype))
    tensors.write(plan.norm, norm)


def _tick(lanes: Sequence[Lane], dtype: str) -> dict[int, Controls]:
    """Each wrapper's controls. One around several chains has a single clock."""
    controls: dict[int, Controls] = {}
    for lane in sorted(lanes, key=lambda lane: lane.chain.rule is None):
        for stage in lane.chain.stages:
            if id(stage.clock) not in controls:
                controls[id(stage.clock)] = stage.clock._tick(lane.updates, dtype)
    return controls
