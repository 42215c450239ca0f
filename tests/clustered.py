"""Seeded models whose modes Gibbs chains cannot cross, and their distributions as mixtures."""

import copy
import itertools
import math
from typing import NamedTuple

import torch
from torch.nn.functional import one_hot, pad, softplus

import fastrbm

LAYERED = [f"{x}{y}" for y in ("RBM", "DBM") for x in ("", "Spin", "Categorical", "Gaussian")]
KINDS = [*LAYERED, "SpikeSlabRBM"]
CATEGORIES = 4


class Case(NamedTuple):
    model: torch.nn.Module
    centres: torch.Tensor  # With a value for each unit
    rows: torch.Tensor  # Drawn around those, and not trained on


def is_real(kind):
    return kind.startswith(("Gaussian", "Spike"))


def build(kind, n_visible, n_hidden):
    options = {"n_categories": CATEGORIES} if "Categorical" in kind else {}
    sizes = [[n_visible, n_hidden, 4]] if "DBM" in kind else [n_visible, n_hidden]
    return getattr(fastrbm, kind)(*sizes, **options)


def units(kind, rows):
    return one_hot(rows, CATEGORIES).flatten(-2).double() if "Categ" in kind else rows.double()


def clusters(kind, n_rows, n=None):
    """Return centres and rows around them. Their number, shares, width and noise are drawn."""
    n = n or int(torch.randint(2, 6, ()))
    shares = torch.distributions.Dirichlet(torch.full((n,), 1.5)).sample() + 0.03
    labels = torch.multinomial(shares, n_rows, replacement=True)
    if is_real(kind):
        centres = (2.5 + 2 * torch.rand(())) * torch.randn(n, int(torch.randint(6, 16, ())))
        return centres, centres[labels] + torch.randn(n_rows, centres.shape[1])
    values = CATEGORIES if "Categ" in kind else 2
    centres = torch.randint(values, (n, int(torch.randint(30, 90, ()))))
    noise = torch.randint(values, (n_rows, centres.shape[1]))
    rows = centres[labels].where(torch.rand(noise.shape) > 0.05 + 0.1 * torch.rand(()), noise)
    if "Categ" in kind:
        return centres, rows
    return tuple((2.0 * x - 1 if "Spin" in kind else x.float()) for x in (centres, rows))


def fitted(kind, seed, n_clusters=None):
    torch.manual_seed(seed)
    centres, rows = clusters(kind, 640, n_clusters)
    model = build(kind, rows.shape[1], 6 if "Slab" in kind else 12 if n_clusters else 8 + seed % 3)
    fastrbm.fit(model, rows[40:], epochs=30 if n_clusters else 8, progress=False)
    return Case(model.requires_grad_(False), units(kind, centres), rows[:40])


@torch.no_grad()
def by_hand(kind, seed):
    """Each cluster has a hidden unit, the others are noise, and no memory says where they lie."""
    torch.manual_seed(seed)
    centres, rows = clusters(kind, 40)
    n, marks = len(centres), units(kind, centres).float()
    model = build(kind, rows.shape[1], n + 3).requires_grad_(False)
    if is_real(kind):
        # Directions at obtuse angles exclude each other.
        marks = torch.linalg.qr(marks.T).Q.T * (7 + 3 * torch.rand(n, 1))
        marks -= marks.mean(0)
    if "Slab" in kind:
        model.free_weight[:, :n] = marks.T / marks.norm(dim=1)
        model.slab_mean[:n], bias = 1.0 * marks.norm(dim=1), model.hidden_bias
    else:
        (weight, *upper), (_, bias, *_) = _parts(model)
        weight.normal_(0, 0.1)
        if "Gaussian" in kind:
            weight[:, :n] = marks.T
        elif "Spin" in kind or "Categ" in kind:
            weight[:, :n] = (1.5 if "Spin" in kind else 4) * (marks - marks.mean()).T
        else:
            weight[:, :n] = 3 * (2 * marks - 1).T
        for x in upper:
            x.normal_(0, 1.0)
    # With each cluster's unit on alone, the mixture gets shares that are drawn.
    target = torch.distributions.Dirichlet(torch.full((n,), 2.0)).sample().log()
    law = Mixture(model)
    alone = (law.hidden[:, :n] @ (2.0 ** torch.arange(n)).double()).long()
    masses = torch.stack([law.log_mass[alone == code].logsumexp(0) for code in range(2**n)])
    bias[:n] += (target - masses[2 ** torch.arange(n)] + masses[0]).float()
    law = Mixture(model)
    picks = law.log_mass.argsort(descending=True)
    codes = [picks[alone[picks] == code][0] for code in range(2**n)]
    heavy = [i for i in codes if law.log_mass[i] > law.log_z - 8]
    return Case(model, law.means[torch.stack(heavy)], law.sample(40))


def flow_case(kind, seed, is_fitted):
    """Return a one-step flow over a machine of this kind, and rows that it was not trained on."""
    if is_fitted:
        torch.manual_seed(seed)
        rows = clusters(kind, 640)[1]
        model = fastrbm.PIAF(build(kind, rows.shape[1], 6), hidden=[16])
        fastrbm.fit(model, rows[40:], epochs=8, progress=False)
        return model.requires_grad_(False), rows[:40]
    base, _, rows = by_hand(kind, seed)
    model = fastrbm.PIAF(base, hidden=[16]).requires_grad_(False)
    for parameter in model.flow.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model, model.decode(rows)


def recurrent_case(kind, seed, is_fitted, *, flow=False):
    """Return a model whose frames tend to stay in their cluster, and sequences of 3 frames."""
    if is_fitted:
        torch.manual_seed(seed)
        centres, rows = clusters(kind, 2400)
        # Rows of one cluster follow each other, until the order within blocks of 24 ends that.
        nearest = torch.cdist(rows, centres).argmin(1).view(-1, 24).argsort(dim=1, stable=True)
        x = rows.view(100, 24, -1).take_along_dim(nearest[..., None], 1).view(400, 6, -1)
        base = build(kind, rows.shape[1], 6)
        model = fastrbm.Recurrent(fastrbm.PIAF(base, hidden=[16]) if flow else base, hidden_size=8)
        fastrbm.fit(model, x[8:], epochs=8, progress=False)
        return model.requires_grad_(False), x[:8, :3]
    base, rows = flow_case(kind, seed, False) if flow else by_hand(kind, seed)[::2]
    model = fastrbm.Recurrent(base, hidden_size=8).requires_grad_(False)
    model.readout.weight[: base.n_hidden].normal_(0, 0.7)
    return model, rows[:24].view(8, 3, -1)


@torch.no_grad()
def after(model, prefix):
    """Return a copy of a recurrent model's base, with the biases of the frame after these."""
    base, state = (
        copy.deepcopy(model.base),
        model.rnn((prefix - model.location) / model.scale)[1][0],
    )
    machine, shift, n = base.machine, model.shift_scale * model.readout(state), model.n_hidden
    machine.hidden_bias += shift[:n]
    if len(shift) > n:
        machine.visible_bias += shift[n:]
    if isinstance(machine, fastrbm.GaussianRBM):
        machine.hidden_bias -= shift[n:] / machine.log_variance.exp() @ machine.weight
    return base


def exact_rows(model, n, first=None):
    """Draw from a machine, or from a one-step flow given the values of its ``first`` columns."""
    law = Mixture(model.machine)
    if model is model.machine:
        return law.sample(n)
    if first is not None and (k := len(first)):
        # The first columns of the encoding follow from those of the row alone.
        law.condition(model.encode(pad(first, (0, model.n_visible - k)))[0][:k].double())
    return model.decode(law.sample(n))


def _parts(model):
    if hasattr(model, "weights"):
        return [*model.weights], [*model.biases]
    return [model.weight], [model.visible_bias, model.hidden_bias]


class Mixture:
    """A model as a mixture over its first hidden layer, from the definition of its energy."""

    @torch.no_grad()
    def __init__(self, model):
        self.kind = kind = type(model).__name__
        weights, biases = ([x.double() for x in part] for part in _parts(model))
        weight, visible = weights[0], biases[0].flatten()
        self.hidden = h = torch.tensor(
            [*itertools.product([0.0, 1.0], repeat=weight.shape[1])]
        ).double()
        self.log_mass, self.fields = h @ biases[1], visible + h @ weight.T
        if "DBM" in kind:
            self.log_mass += softplus(biases[2] + h @ weights[1], threshold=50).sum(1)
        if "Slab" in kind:
            precision = torch.diag_embed(
                model.log_precision.double().exp() + h @ model.modulation.double().T
            )
            precision -= (weight * h[:, None]) @ weight.T
            pull = (h * model.slab_mean.double()) @ weight.T
            self.covariance = precision.inverse()
            shift = (self.covariance @ pull[..., None])[..., 0]
            self.means = visible + shift
            constant = sum(weight.shape) * math.log(2 * math.pi)
            self.log_mass += 0.5 * ((shift * pull).sum(1) - precision.logdet() + constant)
        elif "Gaussian" in kind:
            variance = model.log_variance.double().exp()
            self.means, self.covariance = self.fields, variance.diag().expand(len(h), -1, -1)
            terms = (self.fields**2 - visible**2) / variance + torch.log(2 * math.pi * variance)
            self.log_mass += 0.5 * terms.sum(1)
        else:
            logits = self.fields.unflatten(1, (-1, CATEGORIES if "Categ" in kind else 1))
            if "Categ" not in kind:
                logits = torch.cat([-logits if "Spin" in kind else 0 * logits, logits], 2)
            self.log_mass += logits.logsumexp(2).sum(1)
            self.chances = logits.softmax(2)
            self.means = self.chances.flatten(1) if "Categ" in kind else self.chances[..., 1]
            self.means = 2 * self.means - 1 if "Spin" in kind else self.means
        self.log_z = self.log_mass.logsumexp(0).item()

    def sample(self, n):
        states = torch.multinomial(self.log_mass.softmax(0), n, replacement=True)
        if is_real(self.kind):
            noise = torch.randn(n, self.means.shape[1], 1).double()
            factors = torch.linalg.cholesky(self.covariance)
            return (self.means[states] + (factors[states] @ noise)[..., 0]).float()
        rows = (
            self.chances.cumsum(2)[states, :, :-1] < torch.rand(n, self.chances.shape[1], 1)
        ).sum(2)
        return (
            rows
            if "Categ" in self.kind
            else 2.0 * rows - 1
            if "Spin" in self.kind
            else rows.float()
        )

    def condition(self, first):
        """Become the law given the values of the first real columns."""
        k = len(first)
        known, gap = self.covariance[:, :k, :k], (first - self.means[:, :k])[..., None]
        gains = torch.linalg.solve(known, self.covariance[:, :k]).mT
        fits = (gap * torch.linalg.solve(known, gap)).sum((1, 2)) + known.logdet()
        self.log_mass, self.means = self.log_mass - fits / 2, self.means + (gains @ gap)[..., 0]
        jitter = 1e-10 * torch.eye(self.means.shape[1])
        self.covariance = self.covariance - gains @ self.covariance[:, :k] + jitter

    def conditional_mean(self, row, seen):
        """Return the mean of each missing unit, or the chance of each missing site's categories."""
        if not is_real(self.kind):
            index = row[seen].clamp(min=0).long().expand(len(self.hidden), -1)[..., None]
            fits = self.chances[:, seen].gather(2, index).log().sum((1, 2))
            means = self.chances if "Categ" in self.kind else self.means
            return torch.tensordot((self.log_mass + fits).softmax(0), means[:, ~seen], 1)
        known, gap = self.covariance[:, seen][:, :, seen], (row - self.means)[:, seen, None]
        solved = torch.linalg.solve(known, gap)
        fits = -0.5 * ((gap * solved).sum((1, 2)) + known.logdet())
        means = self.means[:, ~seen] + (self.covariance[:, ~seen][:, :, seen] @ solved)[..., 0]
        return (self.log_mass + fits).softmax(0) @ means


def shares(case, rows):
    nearest = torch.cdist(units(type(case.model).__name__, rows), case.centres).argmin(1)
    return nearest.bincount(minlength=len(case.centres)) / len(rows)


def masks(rows):
    """Return what is observed of each row: from nothing, through a few values, to most."""
    counts = torch.tensor([0, 1, 2, 3, 4, rows.shape[1] // 2, rows.shape[1] - 2])
    return torch.rand(rows.shape).argsort(1) < counts[torch.arange(len(rows)) % len(counts), None]
