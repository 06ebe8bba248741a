"""The best that torch offers for each dense work, on any device."""

import torch

from benchmarks.keras_steps import AVERAGE_DECAY, CLIP_NORM, WEIGHT_DECAY, Step


def fused_step(work: str, weights: list[torch.Tensor]) -> Step:
    """`weights` have their `grad` set, and every step reuses it."""
    adam = torch.optim.AdamW(weights, weight_decay=WEIGHT_DECAY, fused=True)
    if work == "adam":
        return adam.step

    device = weights[0].device
    # Unscaling works in place, so any scale but a constant 1 would shrink the reused gradients.
    scaler = torch.amp.GradScaler(device.type, init_scale=1.0, growth_interval=2**30)
    scaler.scale(torch.zeros((), device=device))  # The scaler makes its state on first use.
    averages = [weight.detach().clone() for weight in weights]

    def step() -> None:
        with torch.no_grad():
            scaler.unscale_(adam)
            torch.nn.utils.clip_grad_norm_(weights, CLIP_NORM, foreach=True)
            scaler.step(adam)
            scaler.update()
            torch._foreach_lerp_(averages, weights, 1 - AVERAGE_DECAY)

    return step
