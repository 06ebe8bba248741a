"""A shortcut through the decisions of the usual step on a GPU, for an eager framework."""

import math
from collections.abc import Sequence

from keras_opt._backend import native, tensors
from keras_opt._kernels.native import NativePasses
from keras_opt._kernels.native.tally import Records, tally
from keras_opt._step.counters import Counters
from keras_opt._step.partition_step import PartitionStep
from keras_opt._step.plan import Plan
from keras_opt._step.rule_step import RuleStep
from keras_opt._types import Flag


def is_possible(plan: Plan, steps: Sequence[PartitionStep]) -> bool:
    """It takes one rule that needs the norm of all its gradients, and decides nothing else."""
    if not native.TRAINS_EAGERLY or len(steps) != 1 or not isinstance(step := steps[0], RuleStep):
        return False
    if not (isinstance(step.passes, NativePasses) and step.passes.on_cuda):
        return False
    rule, others = step.rule, (plan.scaler, plan.errors, step.partition.joint_clip)
    is_plain = not (any(others) or rule.accumulator or rule.clipnorm or rule.releases)
    is_plain &= len(plan.skips) <= 1 and plan.norm is not None and not tensors.is_compiling()
    needs_norm = bool(plan.skips or rule.global_clipnorm)
    return is_plain and needs_norm and step.has_all_gradients and bool(step.gradients)


def decide(plan: Plan, step: PartitionStep, counters: Counters, unscale: float) -> Flag:
    """Admits, clips and counts, and records the norm. Returns whether the step is admitted."""
    assert isinstance(step, RuleStep)
    rule, squares = step.rule, step.squares()
    assert squares is not None
    assert plan.norm is not None
    skipped = plan.skips[0] if plan.skips else rule.calls  # which is then only read
    old = Records(*map(tensors.read, (rule.calls, skipped, rule.steps, plan.norm)))
    limit = rule.global_clipnorm or math.inf
    found = tally(squares, old, unscale, limit, rule.period, skips=bool(plan.skips))
    if plan.skips:
        counters.set(skipped, found.records.skipped)
        step.is_admitted = step.is_update = found.is_update
    counters.set(rule.calls, found.records.calls)
    counters.set(rule.steps, found.records.counts)
    counters.set(plan.norm, found.records.norm)
    step.unscale, step.factors, step.counted = unscale, found.factor, found.steps
    return step.is_admitted
