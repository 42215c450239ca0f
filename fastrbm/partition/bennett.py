"""Bennett's acceptance ratio: the ratio of two partition functions, from samples of both."""

import math

from torch import Tensor
from torch.nn.functional import logsigmoid

_TOLERANCE, _MOST_ITERATIONS = 1e-6, 100


def log_ratio(lower: Tensor, upper: Tensor) -> float:
    """Return ``log Z_upper - log Z_lower``.

    Each argument is the lower model's energy less the upper one's, at one model's samples. The
    result is the value for which as many lower samples look like upper ones as the reverse.
    """
    lower, upper = lower.double().cpu().flatten(), upper.double().cpu().flatten()
    prior = math.log(len(upper) / len(lower))
    low, high = min(lower.min(), upper.min()).item(), max(lower.max(), upper.max()).item()
    root = 0.5 * (lower.mean() + upper.mean()).item()
    if not math.isfinite(root):
        raise ValueError("The energy of a sample is not finite.")
    for _ in range(_MOST_ITERATIONS):
        up, down = logsigmoid(lower + (prior - root)), logsigmoid((root - prior) - upper)
        excess = (up.logsumexp(0) - down.logsumexp(0)).item()
        if abs(excess) < _TOLERANCE:
            break
        low, high = (root, high) if excess > 0 else (low, root)
        slope = 2 - (up.softmax(0) @ up.exp() + down.softmax(0) @ down.exp()).item()
        # Newton's step, or bisection where that would leave the bracket.
        root += excess / max(slope, _TOLERANCE)
        if not low < root < high:
            root = 0.5 * (low + high)
    return root
