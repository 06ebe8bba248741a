"""Runs one step of a plan.

In order: decide whether to skip, clip, choose the wrappers' actions, update, write the counters.
"""

from collections.abc import Sequence

from keras_opt._backend import data_parallel, ops, tensors
from keras_opt._kernels.actions import Action
from keras_opt._kernels.scalars import all_of, always, both, negated, never, real, select, value_of
from keras_opt._kernels.update import Gradient
from keras_opt._step import norms, tally
from keras_opt._step.counters import Counters
from keras_opt._step.keras_step import KerasStep
from keras_opt._step.partition_step import PartitionStep
from keras_opt._step.plan import Plan
from keras_opt._step.rule_step import RuleStep
from keras_opt._types import Flag, Scalar


def run(plan: Plan, gradients: list[Gradient], static_scale: float) -> Flag:
    """Takes one step, unless it returns False. `gradients` are checked, and in the plan's order."""
    gradients = data_parallel.sum_over_replicas(gradients, list(plan.variables))
    counters = Counters()
    steps: list[PartitionStep] = []
    for partition, positions in zip(plan.partitions, plan.shares, strict=True):
        arguments = partition, [gradients[i] for i in positions], counters, plan.dtype
        steps.append(
            RuleStep(*arguments) if partition.rule else KerasStep(*arguments, static_scale)
        )

    scale_fails: Flag = False
    if tally.is_possible(plan, steps):
        is_admitted = tally.decide(plan, steps[0], counters, 1 / static_scale)
    else:
        is_admitted, scale_fails = _admit(plan, steps, counters, static_scale)
        clip(steps)
        _record_norm(plan, steps, counters)
    for k, step in enumerate(steps):
        if plan.probe:
            plan.probe.record(k, step.is_update, step.measurement)
        step.begin()
    actions = decide_actions(steps, counters, plan.dtype)
    for step, own in zip(steps, actions, strict=True):
        step.update_early(own)
    _finish(steps, actions, counters)

    for error in plan.errors:
        fails = scale_fails if plan.scaler and error is plan.scaler.error else False
        error.finish_step(fails, plan.scaler.state if plan.scaler else ())
    return is_admitted


def _admit(
    plan: Plan, steps: Sequence[PartitionStep], counters: Counters, static_scale: float
) -> tuple[Flag, Flag]:
    """Returns whether the call runs, and whether the loss scale has fallen to its minimum."""
    is_admitted = all_of([error.admits_step() for error in plan.errors])
    unscale: Scalar = 1 / static_scale
    scale_fails: Flag = False
    if plan.scaler:
        unscale = 1 / real(value_of(plan.scaler.scale), plan.dtype)
        is_finite = norms.is_finite(norms.total([step.squares() for step in steps]))
        scale_fails = plan.scaler.adjust(is_finite, is_admitted, counters)
        is_admitted = both(is_admitted, is_finite)
    elif plan.skips:
        is_finite = norms.is_finite(norms.total([step.squares() for step in steps]))
        for count in plan.skips:
            counters.advance(count, both(is_admitted, negated(is_finite)))
        is_admitted = both(is_admitted, is_finite)
    for step in steps:
        step.admit(is_admitted, unscale)
    return is_admitted, scale_fails


def clip(steps: Sequence[PartitionStep]) -> None:
    for step in steps:
        if never(step.is_update):
            continue
        if joint := step.partition.joint_clip:
            squares = [other.squares() for other in steps if other.partition.joint_clip is joint]
            step.clip(norms.total(squares), joint.limit)
        rule = step.partition.rule
        if rule and rule.global_clipnorm:
            step.clip(norms.total([step.squares()]), rule.global_clipnorm)
        elif rule and rule.clipnorm and (of_each := step.squares()) is not None:
            step.clip(norms.Squares(of_each[0], of_each[1]), rule.clipnorm)


def _record_norm(plan: Plan, steps: Sequence[PartitionStep], counters: Counters) -> None:
    if plan.norm is None:
        return
    measured = [step.measurement() for step in steps if step.is_measured]
    if not measured or never(is_update := measured[0].is_update):
        return
    unscale = measured[0].unscale
    squares = [each.squares_for(unscale) for each in measured]
    norm = norms.norm(norms.total(squares)) * unscale
    if not always(is_update):
        norm = select(is_update, norm, ops.cast(tensors.read(plan.norm), plan.dtype))
    counters.set(plan.norm, norm)


def decide_actions(
    steps: Sequence[PartitionStep], counters: Counters, dtype: str
) -> list[list[Action]]:
    """The wrappers' actions for each partition. A wrapper around several decides only once."""
    actions: dict[int, Action] = {}
    for step in sorted(steps, key=lambda step: step.partition.rule is None):  # our rules first
        for wrapper in step.partition.wrappers:
            if id(wrapper) not in actions:
                actions[id(wrapper)] = wrapper.action_in(step.is_update, counters, dtype)
    return [[actions[id(wrapper)] for wrapper in step.partition.wrappers] for step in steps]


def _finish(
    steps: Sequence[PartitionStep], actions: Sequence[Sequence[Action]], counters: Counters
) -> None:
    """Finishes the updates and writes the counters.

    A second Ctrl-C, or another signal's handler, can still interrupt an eager step here.
    """
    is_updated = False
    try:
        for step, own in zip(steps, actions, strict=True):
            step.finish(own)
        is_updated = True
        counters.write()
    except (KeyboardInterrupt, SystemExit):
        if is_updated:
            counters.write()
        else:
            for wrapper in {wrapper for step in steps for wrapper in step.partition.wrappers}:
                wrapper.repair()
        raise
