"""Moving persistent chains between modes that Gibbs sampling cannot cross, and when that pays."""

import torch
from torch import Tensor

from fastrbm._domains import REAL
from fastrbm.ops import _jumps
from fastrbm.stack.stack import Stack
from fastrbm.training import input_jumps
from fastrbm.training.clusters import is_clustered
from fastrbm.views.protocol import Partial, State
from fastrbm.views.spike_slab import SpikeSlabView

# The chains of a call pick among this many proposals.
POOL = 256

# Every frame of a sequence weighs each proposal anew, so its pool shrinks as far as the least, to
# keep frames x proposals x units within the budget. They are drawn around this many earlier frames.
_LEAST_POOL, _FRAME_BUDGET, _KEPT_FRAMES = 16, 2**19, 128

# Jumps slow every step, so a model with more weights than this takes them only on clustered data.
# A spike-and-slab RBM has its own limit, as it factorises a matrix for each state, in N² (D + N).
_SMALL_MODEL, _SMALL_FACTORISATION = 2**18, 2**16

Jumpable = Stack | SpikeSlabView


def are_worthwhile(view: Jumpable, rows: Tensor, *, tempered: bool) -> bool:
    if isinstance(view, SpikeSlabView):
        is_small = view.weight.shape[1] ** 2 * sum(view.weight.shape) <= _SMALL_FACTORISATION
        return is_small or is_clustered(rows, REAL)
    # A Gaussian RBM grows modes far from any data, which only the scouts find.
    is_at_risk = not (view.domain.discrete or tempered or len(view.weights) > 1)
    return view.n_weights <= _SMALL_MODEL or is_at_risk or is_clustered(rows, view.domain)


@torch.no_grad()
def jump(
    view: Jumpable,
    chains: State,
    data: Partial,
    scouts: Tensor | None,
    generator: torch.Generator | None,
    *,
    frames: bool = False,
) -> tuple[State, Tensor]:
    """Return the chains after a chance to jump, and the scouts to pass in next time.

    ``data`` is the batch, with a deep model's mean field over it. With ``frames``, each chain
    stands at a row of the batch, and has biases of its own.
    """
    if isinstance(view, Stack) and not view.has_marginal:
        odd, scouts = input_jumps.jump(view, chains, data, scouts, POOL, generator)
        return view.start_from_odd(odd, generator), scouts
    weights, units = view.for_jumps()
    even = slice(0, len(weights) + 1, 2)
    rows = [x for x in data[even] if x is not None], chains[even]
    pool, kept = POOL, _KEPT_FRAMES if frames else 0
    if frames:
        pool = max(_LEAST_POOL, min(POOL, _FRAME_BUDGET // chains[0].numel()))
    odd, scouts = _jumps.jump(weights, units, *rows, scouts, pool, kept=kept, generator=generator)
    return view.start_from_odd(odd, generator), scouts
