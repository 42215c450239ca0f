"""Moving persistent chains between modes that Gibbs sampling cannot cross.

With the visibles summed out, p*(h) has a closed form, so a chain can jump to any hidden state. A
pool of states is drawn from a mixture q of independent units, and each chain picks among the pool
and its own state in proportion to p*(h) / q(h). That is iterated sampling importance resampling,
which leaves the model's law as it is whatever q may be. The mixture has a component at each row of
the batch, for the modes of the data, and at each of a few scouts, which climb p*(h) in search of
the modes that the data lacks. Nothing is enumerated. In a deep model, h is the odd layers;
in a spike-and-slab RBM, it is the spikes.
"""

import torch
from torch import Tensor

from fastrbm._arguments import generator_device
from fastrbm._domains import BINARY, Domain
from fastrbm.views.layered import LayeredView, OddSide
from fastrbm.views.protocol import State
from fastrbm.views.spike_slab import SpikeSide, SpikeSlabView
from fastrbm.views.stack import Partial

POOL = 256

# In each update a scout tries this many flips of one unit. It starts again with this chance from
# fair coins, and with the same chance from a row of the batch.
_SCOUTS, _FLIPS, _RESTART_RATE = 32, 5, 0.03

# Jumps slow every step, so a model with more weights than this takes none if it is deep or
# tempered. If it is discrete, it takes them only on data whose `separation`, measured on this many
# rows, is over this limit. MNIST has 0.05.
_SMALL_MODEL, _MEASURED_ROWS, _SEPARATED = 2**18, 512, 0.1

# A spike-and-slab RBM factorises a matrix for each state, at a cost of about N² (D + N).
_SMALL_FACTORISATION = 2**16

Jumpable = LayeredView | SpikeSlabView
Side = OddSide | SpikeSide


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


class _Draws:
    """Random draws from one generator, on the device where they are needed."""

    def __init__(self, generator: torch.Generator | None, device: torch.device) -> None:
        self.generator, self.device = generator, device

    def uniform(self, *shape: int) -> Tensor:
        source = generator_device(self.generator, self.device)
        return torch.rand(shape, generator=self.generator, device=source).to(self.device)

    def bits(self, probabilities: Tensor) -> Tensor:
        return (self.uniform(*probabilities.shape) < probabilities).to(probabilities)

    def indices(self, size: int, *shape: int) -> Tensor:
        return (size * self.uniform(*shape)).long().clamp(max=size - 1)

    def rows(self, matrix: Tensor, n: int) -> Tensor:
        return matrix[self.indices(len(matrix), n)]


@torch.no_grad()
def jump(
    view: Jumpable,
    chains: State,
    data: Partial,
    scouts: Tensor | None,
    generator: torch.Generator | None,
) -> tuple[State, Tensor]:
    """Return the chains after a chance to jump, and the scouts to pass in next time.

    ``data`` is the batch, with a deep model's mean field over it.
    """
    side, draws = view.odd_side(), _Draws(generator, chains[0].device)
    features = side.posterior(data)
    scouts = _climb(side, scouts, features, draws)
    centres = torch.cat([features, side.settled(scouts)])
    hidden = _resample(side, draws.bits(side.posterior(chains)), centres, draws)
    return view.start_from_odd(hidden, generator), scouts


def _climb(side: Side, scouts: Tensor | None, features: Tensor, draws: _Draws) -> Tensor:
    """Move each scout to the most probable of a few states near it."""
    size = features.shape[1]
    coins = draws.bits(features.new_full((_SCOUTS, size), 0.5))
    row, first, second = draws.bits(draws.rows(features, 3 * _SCOUTS)).chunk(3)
    chance = draws.uniform(_SCOUTS, 1)
    scouts = coins if scouts is None else scouts.to(coins)
    scouts = torch.where(chance < _RESTART_RATE, coins, scouts)
    scouts = torch.where(chance > 1 - _RESTART_RATE, row, scouts)

    flips = draws.indices(size, _FLIPS, _SCOUTS, 1) == torch.arange(size, device=scouts.device)
    settled = side.settled(scouts).round()
    # A false mode is often one cluster's code plus the difference between two others'.
    shifted = (scouts + first - second).clamp(0, 1)
    options = torch.cat([torch.stack([scouts, settled, shifted]), scouts.where(~flips, 1 - scouts)])
    best = side.log_marginal(options).argmax(0)
    return options[best, torch.arange(_SCOUTS, device=best.device)]


def _resample(side: Side, hidden: Tensor, centres: Tensor, draws: _Draws) -> Tensor:
    """Let each row of ``hidden`` pick among itself and a pool drawn around ``centres``."""
    n, size = hidden.shape
    # About one unit of a draw is flipped, which reaches the neighbours that huge weights wall off.
    # A component of fair coins keeps q from vanishing anywhere.
    blur = min(0.25, 1 / size)
    centres = torch.cat([blur + (1 - 2 * blur) * centres, centres.new_full((1, size), 0.5)])
    pool = draws.bits(draws.rows(centres, POOL))
    states = torch.cat([hidden, pool])
    log_q = torch.addmm((-centres).log1p().sum(1), states, centres.logit().T).logsumexp(1)
    own, pooled = torch.split(side.log_marginal(states) - log_q, [n, POOL])

    leaves = draws.uniform(n) < torch.sigmoid(pooled.logsumexp(0) - own)
    picks = torch.searchsorted(pooled.softmax(0).cumsum(0), draws.uniform(n).to(pooled))
    return torch.where(leaves[:, None], pool[picks.clamp(max=POOL - 1)], hidden)
