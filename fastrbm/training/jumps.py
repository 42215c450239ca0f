"""Moving persistent chains between modes that Gibbs sampling cannot cross, and when that pays."""

import torch
from torch import Tensor

from fastrbm._domains import BINARY, Domain
from fastrbm.ops import _jumps
from fastrbm.views.layered import LayeredView
from fastrbm.views.protocol import State
from fastrbm.views.spike_slab import SpikeSlabView
from fastrbm.views.stack import Partial

# The chains of a call pick among this many proposals.
POOL = 256

# Every frame of a sequence weighs each proposal anew, so its pool shrinks as far as the least, to
# keep frames x proposals x units within the budget. They are drawn around this many earlier frames.
_LEAST_POOL, _FRAME_BUDGET, _KEPT_FRAMES = 16, 2**19, 128

# Jumps slow every step, so a model with more weights than this takes none if it is deep or
# tempered. If it is discrete, it takes them only on data whose `separation`, measured on this many
# rows, is over this limit. MNIST has 0.05.
_SMALL_MODEL, _MEASURED_ROWS, _SEPARATED = 2**18, 512, 0.1

# A spike-and-slab RBM factorises a matrix for each state, at a cost of about N² (D + N).
_SMALL_FACTORISATION = 2**16

Jumpable = LayeredView | SpikeSlabView


def are_worthwhile(view: Jumpable, rows: Tensor, *, tempered: bool) -> bool:
    if isinstance(view, SpikeSlabView):
        return view.weight.shape[1] ** 2 * sum(view.weight.shape) <= _SMALL_FACTORISATION
    if view.n_weights <= _SMALL_MODEL:
        return True
    if tempered or len(view.weights) > 1:
        return False
    return not view.domain.discrete or separation(rows, view.domain) > _SEPARATED


def separation(rows: Tensor, domain: Domain = BINARY) -> float:
    """Return the widest gap in a typical row's distances to the others, over their mean."""
    # A generator of its own leaves training's random stream as it is.
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    some = rows[order[:_MEASURED_ROWS].to(rows.device)].cpu()
    some = domain.probability(domain.units(some, torch.float64))
    differing = some @ (1 - some).T
    # The nearest is the row itself, and the furthest few may be outliers.
    distances = (differing + differing.T).sort().values[:, 1 : len(some) * 19 // 20]
    if distances.shape[1] < 2:
        return 0.0
    return (distances.diff().amax(1).median() / distances.mean().clamp(min=1)).item()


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
    weights, units = view.for_jumps()
    even = slice(0, len(weights) + 1, 2)
    rows = [x for x in data[even] if x is not None], chains[even]
    pool, kept = POOL, _KEPT_FRAMES if frames else 0
    if frames:
        pool = max(_LEAST_POOL, min(POOL, _FRAME_BUDGET // chains[0].numel()))
    odd, scouts = _jumps.jump(weights, units, *rows, scouts, pool, kept=kept, generator=generator)
    return view.start_from_odd(odd, generator), scouts
