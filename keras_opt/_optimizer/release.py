"""How a loss comes to start a call that releases its gradients."""

from keras_opt._backend import backward, tensors
from keras_opt._optimizer.nesting import Nesting
from keras_opt._step.release import ReleasedCall, refusal
from keras_opt._types import Tensor


def armed(nesting: Nesting, loss: Tensor) -> Tensor:
    """A loss whose backward pass updates the variables. Without one, `apply` does as usual."""
    state, optimizer = nesting.levels[0], nesting.outermost
    is_outermost = not any(holder.optimizer.built for holder in state.holders)
    if not (backward and optimizer.built and is_outermost and backward.can_watch(loss)):
        return loss
    if reason := backward.obstacle():
        raise refusal(reason)
    plan = nesting.plan()
    # To swap an average out now would change weights that the forward pass has used.
    if any(
        each.average.backups or each.average.error.forbids_steps
        for each in nesting.levels
        if each.average
    ):
        return loss

    @tensors.step_function
    def start() -> None:
        if earlier := state.released:
            if earlier.backward_pass == backward.current_pass():
                return  # the pass has several losses from `scale_loss`
            earlier.close()
            if earlier.is_backward_over and earlier.has_updated:
                raise refusal(
                    "a second backward pass came before `apply`. To add up gradients, use "
                    "`gradient_accumulation_steps` and call `apply` after each pass"
                )
        if not state.is_ready:
            nesting.prepare()
        state.released = ReleasedCall(
            state.plan or plan, optimizer.loss_scale_factor or 1.0, forget
        )

    def forget() -> None:
        state.released = None

    return backward.watched(loss, start)
