"""A last small shift of a `Recurrent` model's hidden biases, for the shares of its own sequences.

The likelihood sets each frame's shares given a past from the data. In generation the past is the
model's own, and where frames tend to stay in their cluster, a small error adds up over many.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrbm.models.piaf import PIAF
from fastrbm.models.recurrent import Recurrent
from fastrbm.models.smoothing.sums import Frame, Shifts, Sum
from fastrbm.modes.annealing import picks

# Each round generates about this many frames, or as many as this many multiplications allow. There
# are at most this many rounds, and a sequence has at most this many frames.
_FRAMES, _EFFORT, _ROUNDS, _LONGEST = 2**15, 2**32, 4, 64

# A frame is judged by the nearest of this many of the data's, along at most this many principal
# components, which have this share of the first one's variance. Those of the shift need less.
_MARKS, _AXES, _LEAST_OF_A_MARK, _LEAST_OF_A_SHIFT = 256, 8, 0.1, 0.03

# In their standard deviations, a smaller gap is left. A step has at most this many nats.
_NEAR, _LONGEST_STEP = 0.02, 1.0

# A gap of which more than this share remains has another cause, such as clusters with one code.
_REMAINING = 0.5


def _whitening(rows: Tensor, least: float) -> Tensor:
    """Return the leading principal components as columns, each over its standard deviation."""
    _, values, axes = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
    is_kept = values**2 > least * values[0] ** 2
    columns: Tensor = (axes.T * len(rows) ** 0.5 / values)[:, is_kept][:, :_AXES]
    return columns


def correction(
    model: Recurrent,
    read_out: Callable[[Tensor], Shifts],
    total: Sum,
    rows: Tensor,
    features: Tensor,
    shares: Tensor,
    length: float,
    generator: torch.Generator,
) -> Tensor:
    """Return the shift under which generated frames lie near the data's ``rows`` in their shares.

    ``rows`` are as the machine sees them, in a random order, and ``total`` sums over any frame.
    """

    def decoded(x: Tensor) -> Tensor:
        return model.base.decode(x) if isinstance(model.base, PIAF) else x

    rows = decoded(rows)
    marks, axes = rows[:_MARKS].double(), _whitening(features, _LEAST_OF_A_SHIFT)
    marks, points, blank = (
        marks @ _whitening(marks, _LEAST_OF_A_MARK),
        total.points @ axes,
        torch.zeros_like(rows[0]),
    )
    frame, length = (
        Frame(model.machine.snapshot(), blank, blank.bool()),
        min(round(length), _LONGEST),
    )
    cost = len(points) * (100 + model.n_hidden + 8 * model.n_visible * model.base.binary)
    cost += sum(x.numel() for x in model.parameters()) // 8  # Large products are quick.
    n = min(_FRAMES, _EFFORT // cost) // length

    def marked(x: Tensor) -> Tensor:
        nearest: Tensor = torch.cdist(x, rows[:_MARKS]).argmin(1)
        return marks[nearest]

    def generated(shift: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sequence's mean mark, and the gradient of its log-probability."""
        state = rows.new_zeros(n, model.hidden_size)
        means, scores = (x.new_zeros(n, x.shape[1]) for x in (marks, points))
        for _ in range(length):
            hidden, *others = read_out(state)
            shifts = hidden + shift.to(hidden), *others
            laws = (frame.log_masses(shifts, total.points) + total.log_weights).softmax(1)
            picked = picks(laws, 1, generator)[:, 0]
            view = frame.base.shifted(*shifts).view()
            x = decoded(view.start_from_odd(total.points[picked], generator)[0])
            means, scores = means + marked(x) / length, scores + points[picked] - laws @ points
            state = model.states(x[:, None], state, precise=False)[:, 1]
        return means, scores

    target, gaps = shares @ marked(rows), [torch.inf]
    best = shift = torch.zeros_like(features[0])
    for _ in range(_ROUNDS if length > 1 and n > 1 and axes.numel() and marks.numel() else 0):
        means, scores = generated(shift)
        gap, noise = target - means.mean(0), (means.var(0).sum() / n).sqrt()
        if not gap.norm() < gaps[-1]:
            break
        best, gaps = shift, [*gaps, gap.norm().item()]
        if gaps[-1] < max(_NEAR, 2 * noise.item()):
            break
        slopes = (means - means.mean(0)).T @ scores / n
        step = torch.linalg.pinv(slopes, rtol=0.02) @ gap
        shift = shift + axes @ step * (_LONGEST_STEP / step.norm()).clamp(max=1)
    return best * (len(gaps) > 2 and gaps[-1] < _REMAINING * gaps[1])
