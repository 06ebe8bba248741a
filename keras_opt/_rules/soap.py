"""SOAP, which runs Adam in the eigenbasis of Shampoo's preconditioner."""

import dataclasses
from collections.abc import Callable

from keras_opt._arguments.layouts import HEAD, MATRIX, UNKNOWN
from keras_opt._backend import ops as tensor_ops
from keras_opt._optimizer import LearningRate, argument, saved_as
from keras_opt._optimizer.matrix_rule import MatrixRule
from keras_opt._rules.adam import track_moments
from keras_opt._rules.folding import Folding
from keras_opt._rules.matrices import (
    eigenvectors,
    gram,
    refined,
    reordered,
    rotated,
    rotated_back,
)
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops
from keras_opt._trace.values import Shape
from keras_opt._types import Tensor


@saved_as("SOAP")
class SOAP(MatrixRule):
    """Adam in the eigenbasis of Shampoo's preconditioner. Matches its authors' code.

    It follows their version of December 2024. Each side of a matrix has a Gram matrix `G` of the
    gradients, and a basis `Q` of the eigenvectors of `G`. A variable's first
    gradient only initializes these, and `t` counts the later gradients. For a matrix:

        x = Q0.T @ g @ Q1
        m = beta_1 * m + (1 - beta_1) * x
        v = beta_2 * v + (1 - beta_2) * x * x
        u = Q0 @ (m / (sqrt(v) + epsilon)) @ Q1.T
        w -= rate * sqrt(1 - beta_2^t) / (1 - beta_1^t) * u
        w -= rate * weight_decay * w
        G0 = shampoo_beta * G0 + (1 - shampoo_beta) * g @ g.T       and G1 from g.T @ g

    Every `precondition_frequency` updates, each `Q` is refined by one step of power iteration, and
    the moments are carried over to the new basis. The rule is only partly fused: the framework
    computes the matrix products and decompositions. For a matrix that is not square, the first `G`
    of the longer axis has many valid eigenbases, so two backends take different but equally good
    steps.

    It reads each kernel's matrices from its layer, as `FusedMuon` does. Vectors, tables and LoRA's
    adapters get no basis. A tensor that no layer explains has one for each axis.

    >>> w, optimizer = keras.Variable([1.0, 2.0]), ko.SOAP(0.25, weight_decay=0.0)
    >>> for _ in range(2):
    ...     optimizer.apply([np.array([3.0, -3.0])], [w])
    >>> w.numpy().round(4).tolist()
    [0.75, 2.25]

    Args:
        learning_rate: A number, a schedule, or a callable of no arguments.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
        shampoo_beta: The decay of the Gram matrices. None means `beta_2`.
        epsilon: Added to the square root of the second moment.
        weight_decay: Decoupled weight decay, applied after the step.
        precondition_frequency: The number of updates between refreshes of the bases.
        max_precond_dim: An axis longer than this, such as a vocabulary, is not preconditioned.
        bias_correction: Whether to apply Adam's bias correction.
        state_dtype: How `m` and `v` are stored: "float32", "bfloat16" or "int8".
        master_weights: Whether to keep a float32 master copy of each 16-bit variable.
        **kwargs: The arguments that all rules share, such as `groups` and `global_clipnorm`.

    State:
        8 bytes per parameter, and `8 * n * n` for each axis of length `n`. That is 24 bytes per
        parameter for a square matrix, and 42 for one of shape [n, 4 * n].

    Reference:
        Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam" (2024).
    """

    learning_rate: LearningRate = argument(3e-3)
    beta_1: float = argument(0.95, "[0, 1)")
    beta_2: float = argument(0.95, "[0, 1)")
    shampoo_beta: float | None = argument(None, "[0, 1)")
    epsilon: float = argument(1e-8)
    weight_decay: float = argument(0.01)
    precondition_frequency: int = argument(10, "[1, inf)")
    max_precond_dim: int = argument(10000, fixed=True)
    bias_correction: bool = argument(True)

    def _view(self, shape: Shape) -> "_View":
        layout = self._layout(shape)
        if layout.role not in (MATRIX, HEAD, UNKNOWN):
            return _View(shape, ())
        if layout.role == UNKNOWN or (len(shape) == 2 and layout.pieces == 1):
            return _View(shape, tuple(i for i, n in enumerate(shape) if n <= self.max_precond_dim))
        folding = Folding.of(layout, shape)
        sides = folding.inputs, folding.outputs
        return _View(
            sides, tuple(i for i, n in enumerate(sides) if 1 < n <= self.max_precond_dim), folding
        )

    def _treatment(self, shape: Shape) -> str:
        view = self._view(shape)
        return (
            f"on {view.folding or list(shape)}"
            if view.axes
            else f"Adam ({self._layout(shape).role})"
        )

    def slots(self, shape: Shape) -> dict[str, Slot]:
        view = self._view(shape)
        squares = {
            view.slot(name, i): Slot(shape=(view.count * view.shape[i], view.shape[i]))
            for i in view.axes
            for name in ("gram", "basis")
        }
        return {"m": Slot(small="signed"), "v": Slot(small="positive"), **squares}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        t, view = h.t - 1, self._view(h.shape)
        bases = [s[view.slot("basis", i)] for i in view.axes]

        # The first gradient must not reach the moments. The bases start at 0, so rotating zeroes
        # it. A variable with no basis multiplies it by `t > 0` instead.
        x = ops.whole(_turned, g, view, rotated, *bases, batched=True) if bases else (t > 0) * g
        track_moments(s, x, self.beta_1, self.beta_2)
        u = s.m / (ops.sqrt(s.v) + self.epsilon)
        rate = h.rate
        if self.bias_correction:
            c1, c2 = h.bias_correction(self.beta_1, t), h.bias_correction(self.beta_2, t)
            rate = rate * ops.sqrt(c2) / c1
        if bases:
            u = ops.whole(_turned, u, view, rotated_back, *bases, batched=True)
            self._update_preconditioner(g, s, t, view)
        moved = w - rate * u
        return ops.where(t > 0, moved - h.rate * h.decay * moved, w)

    def _update_preconditioner(self, g: Value, s: SlotValues, t: Value, view: "_View") -> None:
        beta = self.beta_2 if self.shampoo_beta is None else self.shampoo_beta
        grams, bases = [], []
        for i in view.axes:
            old, basis = s[view.slot("gram", i)], s[view.slot("basis", i)]
            new = beta * old + (1 - beta) * ops.whole(_gram, g, view, i, like=old, batched=True)
            s[view.slot("gram", i)] = new
            grams.append(new)
            bases.append(ops.whole(_first_basis, new, like=basis, when=t == 0, batched=True))
        is_due = (t > 0) & (t % self.precondition_frequency == 0)
        state = s.m, s.v, *bases
        s.m, s.v, *bases = ops.whole(
            _refreshed, view, *state, *grams, like=state, when=is_due, batched=True
        )
        for i, basis in zip(view.axes, bases, strict=True):
            s[view.slot("basis", i)] = basis


@dataclasses.dataclass(frozen=True)
class _View:
    """A variable as `count` tensors of one `shape`, whose `axes` each have a basis."""

    shape: Shape
    axes: tuple[int, ...]
    folding: Folding | None = None  # None if that is the variable as it is

    @property
    def count(self) -> int:
        return self.folding.count if self.folding else 1

    def slot(self, name: str, axis: int) -> str:
        """A slot has the squares of all `count` tensors, one above the other."""
        return f"{name}_{('in', 'out')[axis]}" if self.folding else f"{name}{axis}"

    def of(self, x: Tensor) -> Tensor:
        return self.folding.folded(x) if self.folding else x

    def back(self, y: Tensor, like: Tensor) -> Tensor:
        return self.folding.unfolded(y, like) if self.folding else y


def _squares(slot: Tensor) -> Tensor:
    return tensor_ops.reshape(slot, (-1, slot.shape[-1], slot.shape[-1]))


def _as_slot(squares: Tensor, like: Tensor) -> Tensor:
    return tensor_ops.reshape(squares, (like.shape[0], -1, squares.shape[-1]))


def _turned(x: Tensor, view: _View, turn: Callable[..., Tensor], *bases: Tensor) -> Tensor:
    return view.back(turn(view.of(x), view.axes, *map(_squares, bases)), like=x)


def _gram(g: Tensor, view: _View, axis: int) -> Tensor:
    return _as_slot(gram(view.of(g), axis), like=g)


def _first_basis(grams: Tensor) -> Tensor:
    return _as_slot(eigenvectors(_squares(grams)), like=grams)


def _refreshed(view: _View, m: Tensor, v: Tensor, *slots: Tensor) -> list[Tensor]:
    """Refines the bases, and returns `m` and `v` in the new bases, followed by those bases.

    `slots` holds the old bases and then the Gram matrices, one of each for every axis.
    """
    axes, squares, second = view.axes, list(map(_squares, slots)), view.of(v)
    old_bases, grams, bases = squares[: len(axes)], squares[len(axes) :], []
    for axis, old, symmetric in zip(axes, old_bases, grams, strict=True):
        basis, order = refined(symmetric, old)
        bases.append(basis)
        second = reordered(second, axis, order)
    first = rotated(rotated_back(view.of(m), axes, *old_bases), axes, *bases)
    return [view.back(first, m), view.back(second, v), *(_as_slot(x, like=m) for x in bases)]
