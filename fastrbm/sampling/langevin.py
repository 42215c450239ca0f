"""Metropolis-adjusted Langevin steps, for a density that has no Gibbs sampler."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrbm._arguments import generator_device

# The acceptance that each row's step length is tuned to (Roberts and Rosenthal, 1998), and the
# pace of that tuning.
_ACCEPTANCE, _PACE = 0.574, 0.3

_FIRST_LENGTH = 0.1


@torch.inference_mode(False)
def run(
    energy: Callable[[Tensor], Tensor],
    start: Tensor,
    reach: Tensor,
    steps: int,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """Return each row's last state, and its mean over the second half of the steps.

    ``reach`` is the scale of each column's moves, and 0 holds it. The first half tunes the steps.
    """

    def evaluated(x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            value = energy(x)
            return value.detach()[..., None], reach * torch.autograd.grad(value.sum(), x)[0]

    source, x = generator_device(generator, start.device), start.detach().clone()
    value, slope = evaluated(x)
    length, mean = torch.full_like(value, _FIRST_LENGTH).to(x), torch.zeros_like(x)
    for step in range(steps):
        noise = torch.randn(x.shape, generator=generator, device=source).to(x) * (reach != 0)
        moved = x + length * reach * (noise - 0.5 * length * slope)
        new_value, new_slope = evaluated(moved)
        back = 0.5 * length * (slope + new_slope) - noise
        log_ratio = value - new_value + 0.5 * (noise.square() - back.square()).sum(-1, keepdim=True)
        chance = log_ratio.clamp(max=0).exp().nan_to_num(0)
        accepted = torch.rand(chance.shape, generator=generator, device=source).to(chance) < chance
        x, slope = moved.where(accepted, x), new_slope.where(accepted, slope)
        value = new_value.where(accepted, value)
        if step < steps // 2:
            length = (length * torch.exp(_PACE * (chance - _ACCEPTANCE))).clamp(max=10).to(x)
        else:
            mean = mean.lerp(x, 1 / (step - steps // 2 + 1))
    return x, mean
