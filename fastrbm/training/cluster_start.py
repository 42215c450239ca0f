"""A fresh RBM's start as nearly the mixture of the data's clusters.

From random weights the hidden units learn the widest splits, often several the same one. Two
clusters then get one code. Or three are told apart by two splits, whose fourth code is a false mode
with one cluster's probability times the odds of the other two. No later step mends either.

So the units start as the edges of a short tree that joins the clusters' centres, a Steiner tree. A
cluster's code is its path from the root. Branches part at wide angles, and the inner product of two
units' weights is their coupling, so a code that takes two branches is unlikely.
"""

import copy
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fastrbm.models.model import Model
from fastrbm.models.rbm import RestrictedModel
from fastrbm.models.spike_slab import SpikeSlabRBM
from fastrbm.training import balance, clusters
from fastrbm.training.statistics import Statistics, initialise, log_scale

# More hidden units than this learn loose clusters by themselves, and with walls between them that
# chains can cross. Tight ones explain this share of the variance. In human genomes it is a fifth.
_FEW_HIDDEN, _TIGHT = 32, 1 / 3

# The tree is shortened by this many steps of reweighted least squares.
_STEPS = 30

# An edge is dropped if it is shorter than this share of the least distance between two centres.
_SHORTEST = 0.1

# A spike's weights get this norm, and its slab a mean that makes up for it. Its modulation is
# lowered by this many nats. It then moves the visibles as a Gaussian RBM's hidden unit does.
_SPIKE_NORM, _DEMODULATION = 0.05, 4.0

_Machine = RestrictedModel | SpikeSlabRBM


class _Units(NamedTuple):
    """Hidden units, of which each is on where its input is over its threshold."""

    weight: Tensor
    thresholds: Tensor
    means: Tensor


def applies(machine: Model) -> bool:
    """Whether it is an RBM with binary hidden units or spikes."""
    return isinstance(machine, _Machine) and machine.view().has_marginal


@torch.no_grad()
def start(model: Model, rows: Tensor, statistics: Statistics, min_std: float) -> bool:
    """Initialise a fresh model, from these rows' clusters if that gives the higher likelihood.

    Return whether it does.
    """
    machine, trial = model.machine, cast(_Machine, copy.deepcopy(model.machine))
    initialise(machine, statistics)
    rows = model.encoded_rows("data", rows).to(trial.hidden_bias)
    points = clusters.measured(rows, machine.domain)
    members = clusters.partition(points, machine.domain)
    if not 1 < len(members) <= trial.n_hidden + 1:
        return False
    if (
        trial.n_hidden > _FEW_HIDDEN
        and clusters.explained(members, points, machine.domain) < _TIGHT
    ):
        return False
    centres = clusters.means(members, points)
    residuals = points - members.T @ centres
    if not machine.domain.discrete and _has_ties(residuals, points):
        return False
    scatter = residuals.std(0).to(statistics.spread)
    std = _set_std(trial, scatter.maximum(min_std * statistics.spread))
    initialise(trial, statistics)
    units = _units(centres, members.mean(1), std.to(centres), trial)
    if isinstance(trial, SpikeSlabRBM):
        _set_spikes(trial, units, std)
    else:
        _set_hidden(trial, units)
    balance.on_rows(trial, rows)
    if not balance.rough_likelihood(trial, rows) > balance.rough_likelihood(machine, rows):
        return False
    machine.load_state_dict(trial.state_dict())
    return True


def _has_ties(residuals: Tensor, points: Tensor) -> bool:
    """Whether a column that varies is constant in most rows' clusters, as a category's can be.

    Its variance would collapse, and a new row with a rare value would score hundreds of nats lower.
    """
    return bool((residuals.abs().median(0).values < 1e-6 * (points - points[0]).std(0)).any())


def _set_std(machine: _Machine, std: Tensor) -> Tensor:
    """Return that of the visibles, which stays if it is frozen or set. Discrete ones count as 1."""
    logs, power = log_scale(machine)
    if logs is None:
        return torch.ones_like(std)
    if logs.requires_grad and not logs.any():
        logs.copy_(power * std.log())
    return (logs / power).exp()


def _set_hidden(machine: RestrictedModel, units: _Units) -> None:
    (weight,), (visible, hidden), _ = machine.tensors()
    n = len(units.means)
    visible += (weight[:, :n].sum(1) / 2 - units.weight @ units.means).view_as(visible)
    weight[:, :n], hidden[:n] = units.weight, -units.thresholds


def _set_spikes(machine: SpikeSlabRBM, units: _Units, std: Tensor) -> None:
    n, weight = len(units.means), units.weight / std[:, None]
    machine.visible_bias.sub_(units.weight @ units.means)
    machine.slab_mean[:n] = weight.norm(dim=0) / _SPIKE_NORM
    machine.free_weight[:, :n] = weight / machine.slab_mean[:n]
    machine.hidden_bias[:n] = machine.visible_bias / std @ weight - units.thresholds
    if machine.log_modulation is not None:
        machine.log_modulation -= _DEMODULATION


def _units(centres: Tensor, shares: Tensor, std: Tensor, machine: _Machine) -> _Units:
    codes, edges = _tree(centres / std, machine.n_hidden)
    # A bit's logit moves at least four times as far as its mean.
    slope = 4 if machine.domain.kind in ("binary", "categorical") else 1
    weight = slope * (edges @ centres).T
    inputs = centres / std**2 @ weight
    least_on = inputs.where(codes > 0, torch.inf).amin(0)
    most_off = inputs.where(codes == 0, -torch.inf).amax(0)
    parts = weight, (least_on + most_off) / 2, shares @ codes
    return _Units(*(x.to(machine.hidden_bias) for x in parts))


def _tree(centres: Tensor, n_edges: int) -> tuple[Tensor, Tensor]:
    """Return the centres' codes, and each edge as a row of the centres' coefficients.

    It starts as a star. Then the two branches of the root that agree most get a common stem.
    """
    centres = centres - centres.mean(0)
    products, codes = centres @ centres.T, torch.eye(len(centres)).to(centres)
    least = _SHORTEST * torch.pdist(centres).min()
    branches = torch.ones_like(codes[0], dtype=torch.bool)
    edges, lengths = _shortened(codes, products)
    while True:
        live = edges * (branches & (lengths > least))[:, None]
        agreement, place = (live @ products @ live.T).triu(1).flatten().max(0)
        if not agreement > 0:
            break
        pair = [*divmod(int(place), len(edges))]
        grown = torch.cat([codes, codes[:, pair].sum(1, keepdim=True)], 1)
        new = _shortened(grown, products)
        if (new[1] > least).sum() > n_edges:
            break
        branches[pair] = False
        codes, (edges, lengths) = grown, new
        branches = torch.cat([branches, branches.new_ones(1)])
    kept = lengths.argsort(descending=True)[: min(n_edges, int((lengths > least).sum()))]
    return codes[:, kept], _shortened(codes[:, kept], products)[0]


def _shortened(codes: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
    """Return the edges of least total length that take a root to each centre, and their lengths."""
    paths, lengths = codes - codes.mean(0), torch.ones_like(codes[0])
    for _ in range(_STEPS):
        weighted = paths * (lengths / lengths.max()).clamp(min=1e-6)
        edges = weighted.T @ torch.linalg.pinv(weighted @ paths.T, rtol=1e-10, hermitian=True)
        lengths = (edges @ products * edges).sum(1).clamp(min=0).sqrt()
    return edges, lengths
