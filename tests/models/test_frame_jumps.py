"""Jumps where each frame has biases of its own, and the shares that a `Recurrent` model learns."""

import itertools

import pytest
import torch
from torch.nn.functional import one_hot

import fastrbm
from fastrbm.training import jumps

BASES = {
    "binary": fastrbm.RBM,
    "gaussian": fastrbm.GaussianRBM,
    "slab": fastrbm.SpikeSlabRBM,
    "flow": lambda *sizes: fastrbm.PIAF(fastrbm.GaussianRBM(*sizes)),
}


def every_state(size):
    return torch.tensor([*itertools.product([0.0, 1.0], repeat=size)]).double()


def laws(view, states):
    """Return each frame's exact law of the hidden states, as (frames, states)."""
    return view.log_marginal(states[:, None]).softmax(0).T


@pytest.mark.parametrize("kind", ["binary", "gaussian", "slab"])
def test_jumps_bring_each_frame_to_its_own_law(kind):
    torch.manual_seed(0)
    base, states, n = BASES[kind](8, 3), every_state(3), 250
    with torch.no_grad():
        for x in base.parameters():
            x.normal_(0, 0.5)
        shifts = [torch.randn(2, size).repeat_interleave(n, 0) for size in base.shift_sizes]
        view = base.shifted(*shifts).view()
    chains, scouts, counts = view.start(torch.zeros(2 * n, 8)), None, 0
    for step in range(45):
        chains, scouts = jumps.jump(view, chains, chains[:1], scouts, None, frames=True)
        counts += one_hot(torch.cdist(chains[1].double(), states).argmin(1), 8) * (step >= 5)
    found, exact = counts.view(2, n, 8).sum(1) / (40 * n), laws(view, states)[::n]
    assert (exact[0] - exact[1]).abs().max() > 0.15
    assert (found - exact).abs().max() < 0.03


def markov_clusters(centres, binary, stay, n, length):
    """Return sequences, and each frame's chance of each cluster given the frame before it."""
    shares = torch.tensor([0.6, 0.3, 0.1])
    moves, chances, clusters = stay * torch.eye(3) + (1 - stay) * shares, [shares.expand(n, 3)], []
    for _ in range(length):
        clusters.append(torch.multinomial(chances[-1], 1)[:, 0])
        chances.append(moves[clusters[-1]])
    x = centres[torch.stack(clusters, 1)]
    x = (x - (torch.rand_like(x) < 0.03).float()).abs() if binary else x + torch.randn_like(x)
    return x, torch.stack(chances[:-1], 1)


@pytest.mark.parametrize(
    ("kind", "stay"),
    [
        ("binary", 0.0),
        ("gaussian", 0.8),
        pytest.param("binary", 0.8, marks=pytest.mark.slow),
        pytest.param("slab", 0.8, marks=pytest.mark.slow),
        pytest.param("flow", 0.8, marks=pytest.mark.slow),
    ],
)
def test_fit_gives_each_frame_the_shares_that_its_past_implies(kind, stay):
    torch.manual_seed(0)
    binary = kind == "binary"
    centres = torch.rand(3, 40).round() if binary else 3 * torch.randn(3, 10)
    train, _ = markov_clusters(centres, binary, stay, 400, 10)
    x, chances = markov_clusters(centres, binary, stay, 60, 10)
    model = fastrbm.Recurrent(BASES[kind](centres.shape[1], 6), hidden_size=8)
    fastrbm.fit(model, train, epochs=30 if binary else 12, progress=False)

    with torch.no_grad():
        view, states = model.reduce(model.sequences(x, None, "x")).machine.view(), every_state(6)
        picks = torch.multinomial(laws(view, states), 20, replacement=True).T
        drawn = torch.stack([view.start_from_odd(states[i], None)[0] for i in picks])
        drawn = model.base.decode(drawn) if kind == "flow" else drawn
    found = one_hot(torch.cdist(drawn, centres).argmin(2), 3).float().mean(0)
    errors = found - chances.flatten(0, 1)
    assert errors.mean(0).abs().max() < 0.03
    # Shares that ignored the past would be 0.4 away from a sticky chain's.
    assert errors.abs().sum(1).mean() / 2 < 0.15
