"""The shift of the hidden biases that raises the likelihood most, by a sum over hidden states."""

import torch
from torch import Tensor

# Each direction of a shift lets in noise, so it must have this variance among the data's features.
_LEAST_VARIANCE = 1e-3

# Newton's method stops once the means are this near, or after this many steps.
_TOLERANCE, _NEWTON_STEPS = 1e-3, 200


def axes_of(features: Tensor) -> Tensor:
    """Return their principal components as columns, with the leading one last."""
    variances, axes = torch.linalg.eigh(features.T.cov().view(features.shape[1], -1))
    kept: Tensor = axes[:, variances > _LEAST_VARIANCE]
    return kept


def solved(
    log_weights: Tensor,
    states: Tensor,
    targets: Tensor,
    inputs: Tensor,
    shares: Tensor,
    ridge: Tensor,
) -> Tensor:
    """Return the A for which shifts of ``inputs @ A`` do best, by Levenberg and Marquardt's method.

    Each row of ``log_weights`` is a law of the states, whose mean should be a row of ``targets``,
    and which counts for its share. ``ridge`` is a penalty's curvature for each row of A.
    """
    total = states.new_zeros(inputs.shape[1], states.shape[1])
    ridge, damping = ridge[:, None].expand_as(total), 1.0
    weighted = inputs * shares[:, None]

    def tried(matrix: Tensor) -> tuple[Tensor, Tensor]:
        shifts = inputs @ matrix
        logits = torch.addmm(log_weights, shifts, states.T)
        losses = logits.logsumexp(1) - (shifts * targets).sum(1)
        return shares @ losses + (ridge * matrix**2).sum() / 2, logits

    loss, logits = tried(total)
    for _ in range(_NEWTON_STEPS):
        means = (laws := logits.softmax(1)) @ states
        slope = weighted.T @ (means - targets) + ridge * total
        if not slope.norm() > _TOLERANCE:
            break
        # The order of the products keeps their largest tensor small, for one law or for many.
        if len(laws) < states.shape[1]:
            squares = (laws[:, None] * states.T) @ states
        else:
            squares = torch.tensordot(laws, states[:, :, None] * states[:, None], 1)
        spreads = squares - means[:, :, None] * means[:, None]
        curvature = torch.einsum("ra,rb,rij->aibj", weighted, inputs, spreads).flatten(2)
        curvature = curvature.flatten(0, 1) + (ridge.flatten() + damping).diag()
        step = torch.linalg.solve(curvature, slope.flatten()).view_as(total)
        if (new := tried(total - step))[0] < loss:
            total, (loss, logits), damping = total - step, new, max(damping / 4, 1e-9)
        else:
            damping *= 4
    return total
