"""SOAP, which runs Adam in the eigenbasis of Shampoo's preconditioner."""

from collections.abc import Sequence

from keras_opt._optimizer import LearningRate, Rule, argument, saved_as
from keras_opt._rules.adam import track_moments
from keras_opt._rules.matrices import (
    eigenvectors,
    gram,
    refined,
    reordered,
    rotated,
    rotated_back,
)
from keras_opt._trace import Slot, SlotValues, StepInfo, Value, ops
from keras_opt._types import Tensor


@saved_as("SOAP")
class SOAP(Rule):
    """Adam in the eigenbasis of Shampoo's preconditioner. Matches its authors' code.

    It follows their version of December 2024. For a variable with two or more axes, each axis has a
    Gram matrix `G` of the gradients, and a basis `Q` of the eigenvectors of `G`. A variable's first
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

    def _axes(self, shape: tuple[int, ...]) -> list[int]:
        """The axes that are preconditioned, and so have a Gram matrix and a basis."""
        return [i for i, n in enumerate(shape) if len(shape) > 1 and n <= self.max_precond_dim]

    def slots(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        squares = {
            f"{name}{i}": Slot(shape=(shape[i], shape[i]))
            for i in self._axes(shape)
            for name in ("gram", "basis")
        }
        return {"m": Slot(small="signed"), "v": Slot(small="positive"), **squares}

    def update(self, w: Value, g: Value, s: SlotValues, h: StepInfo) -> Value:
        t, axes = h.t - 1, self._axes(h.shape)
        bases = [s[f"basis{i}"] for i in axes]

        # The first gradient must not reach the moments. The bases start at 0, so rotating zeroes
        # it. A variable with no basis multiplies it by `t > 0` instead.
        x = ops.whole(rotated, g, axes, *bases, batched=True) if axes else (t > 0) * g
        track_moments(s, x, self.beta_1, self.beta_2)
        u = s.m / (ops.sqrt(s.v) + self.epsilon)
        rate = h.rate
        if self.bias_correction:
            c1, c2 = h.bias_correction(self.beta_1, t), h.bias_correction(self.beta_2, t)
            rate = rate * ops.sqrt(c2) / c1
        if axes:
            u = ops.whole(rotated_back, u, axes, *bases, batched=True)
            self._update_preconditioner(g, s, t, axes)
        moved = w - rate * u
        return ops.where(t > 0, moved - h.rate * h.decay * moved, w)

    def _update_preconditioner(self, g: Value, s: SlotValues, t: Value, axes: list[int]) -> None:
        beta = self.beta_2 if self.shampoo_beta is None else self.shampoo_beta
        grams, bases = [], []
        for i in axes:
            old, basis = s[f"gram{i}"], s[f"basis{i}"]
            new = beta * old + (1 - beta) * ops.whole(gram, g, i, like=old, batched=True)
            s[f"gram{i}"] = new
            grams.append(new)
            bases.append(ops.whole(eigenvectors, new, like=basis, when=t == 0, batched=True))
        is_due = (t > 0) & (t % self.precondition_frequency == 0)
        state = s.m, s.v, *bases
        s.m, s.v, *bases = ops.whole(
            _refreshed, axes, *state, *grams, like=state, when=is_due, batched=True
        )
        for i, basis in zip(axes, bases, strict=True):
            s[f"basis{i}"] = basis


def _refreshed(axes: Sequence[int], m: Tensor, v: Tensor, *squares: Tensor) -> list[Tensor]:
    """Refines the bases, and returns `m` and `v` in the new bases, followed by those bases.

    `squares` holds the old bases and then the Gram matrices, one of each for every axis.
    """
    old_bases, grams, bases = squares[: len(axes)], squares[len(axes) :], []
    for axis, old, symmetric in zip(axes, old_bases, grams, strict=True):
        basis, order = refined(symmetric, old)
        bases.append(basis)
        v = reordered(v, axis, order)
    return [rotated(rotated_back(m, axes, *old_bases), axes, *bases), v, *bases]
