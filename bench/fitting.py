"""What `fit` does to a binary RBM, in plain torch with the gradient written out and no checks."""

import torch
from torch.nn.functional import softplus

from fastrbm.benchmark.workloads import Workload, fire

POOL, SCOUTS, FLIPS = 256, 32, 5


def bits(probabilities):
    return torch.rand(probabilities.shape).lt_(probabilities).to(probabilities.dtype)


def some(rows, n):
    return rows.index_select(0, torch.randint(len(rows), (n,)))


def free_energy(visible, fields, visible_bias):
    return softplus(fields).sum(1).addmv_(visible, visible_bias, beta=-1, alpha=-1)


def follow(chains, log_weights, changes, batch):
    """Weigh the chains by a change of the model, resample them if need be, and restart a few."""
    n = len(chains)
    changes = changes / changes.std(correction=0).clamp_(min=1)
    log_weights = changes.add_(log_weights).log_softmax(0)
    if (2 * log_weights).exp_().sum().item() > 2 / n:
        edges = (0.3 * log_weights).softmax(0).cumsum(0)
        parents = torch.searchsorted(edges, (torch.arange(n) + torch.rand(())) / n).clamp_(
            max=n - 1
        )
        chains, log_weights = chains[parents], (0.7 * log_weights[parents]).log_softmax(0)
    restarted = torch.rand(n, 1) < 0.002
    if restarted.any():
        chains = torch.where(restarted, some(batch, n), chains)
    return chains, log_weights


class Jumps:
    """The jumps between modes of `fastrbm.training.jumps`, in float64 as there."""

    def __init__(self, n_hidden):
        self.coin = torch.full((1, n_hidden), 0.5, dtype=torch.float64)
        self.scouts = bits(self.coin.expand(SCOUTS, -1))

    def __call__(self, chains, batch, weight, visible_bias, hidden_bias):
        self.model = weight.double(), visible_bias.double(), hidden_bias.double()
        features = self.posterior(batch.double())
        self.climb(features)
        centres = torch.cat([features, self.settled(self.scouts)])
        hidden = self.resample(bits(self.posterior(chains.double())), centres)
        return fire(torch.addmm(visible_bias, hidden.float(), weight.T))

    def posterior(self, visible):
        return torch.addmm(self.model[2], visible, self.model[0]).sigmoid_()

    def visible_fields(self, hidden):
        return torch.addmm(self.model[1], hidden, self.model[0].T)

    def settled(self, hidden):
        return self.posterior(self.visible_fields(hidden).sigmoid_())

    def log_marginal(self, hidden):
        return softplus(self.visible_fields(hidden)).sum(1).addmv_(hidden, self.model[2])

    def climb(self, features):
        row, first, second = bits(some(features, 3 * SCOUTS)).chunk(3)
        chance, size = torch.rand(SCOUTS, 1), features.shape[1]
        scouts = torch.where(chance < 0.03, bits(self.coin.expand(SCOUTS, -1)), self.scouts)
        scouts = torch.where(chance > 0.97, row, scouts)
        flips = torch.randint(size, (FLIPS, SCOUTS, 1)) == torch.arange(size)
        others = scouts, self.settled(scouts).round_(), (scouts + first).sub_(second).clamp_(0, 1)
        options = torch.cat([torch.stack(others), torch.where(flips, 1 - scouts, scouts)])
        best = self.log_marginal(options.flatten(0, 1)).view(-1, SCOUTS).argmax(0)
        self.scouts = options[best, torch.arange(SCOUTS)]

    def resample(self, hidden, centres):
        n, size = hidden.shape
        blur = min(0.25, 1 / size)
        centres = torch.cat([centres.mul_(1 - 2 * blur).add_(blur), self.coin])
        pool = bits(some(centres, POOL))
        states = torch.cat([hidden, pool])
        log_q = torch.addmm((-centres).log1p_().sum(1), states, centres.logit().T).logsumexp(1)
        ratios = self.log_marginal(states).sub_(log_q)
        own, pooled = ratios[:n], ratios[n:]
        leaves = torch.rand(n) < torch.sigmoid(pooled.logsumexp(0) - own)
        picks = torch.multinomial(pooled.softmax(0), n, replacement=True)
        return torch.where(leaves[:, None], pool.index_select(0, picks), hidden)


def plain_fit(shape, data, size, n_chains, rate, *, reweight, jump):
    """Make an epoch of PCD-10 by Adam on the centred gradient, and return the parameters."""
    weight, offset = 0.01 * torch.randn(shape), data.mean(0)
    visible_bias, hidden_bias = offset.logit(1e-3), torch.zeros(shape[1])
    parameters, hidden_offset = (weight, visible_bias, hidden_bias), torch.full(shape[1:], 0.5)
    optimiser = torch.optim.Adam(parameters, rate, fused=True)
    shares = torch.tensor([-1 / size] * size + [1 / n_chains] * n_chains)
    chains, jumps = data[torch.arange(n_chains) % len(data)], jump and Jumps(shape[1])
    batches, log_weights, before = torch.randperm(len(data)).split(size), 0.0, None

    def biases():
        return (
            torch.addmv(visible_bias, weight, hidden_offset, alpha=-1),
            torch.addmv(hidden_bias, weight.T, offset, alpha=-1),
        )

    for step, indices in enumerate(batches):
        batch, (visible, hidden) = data[indices], biases()
        if before is not None:
            now = free_energy(chains, torch.addmm(hidden, chains, weight), visible)
            chains, log_weights = follow(chains, log_weights, before - now, batch)
            torch.exp(log_weights, out=shares[size:])
        if jumps:
            chains = jumps(chains, batch, weight, visible, hidden)
        chains = Workload(weight, visible, hidden, chains, 10, draw=fire).run_plain_torch()
        rows = torch.cat([batch, chains])
        fields = torch.addmm(hidden, rows, weight)
        if reweight:
            before = free_energy(chains, fields[size:], visible)
        means = fields.sigmoid_()
        weighed = (means - hidden_offset).mul_(shares[:, None])
        weight.grad = rows.sub_(offset).T @ weighed
        visible_bias.grad, hidden_bias.grad = shares @ rows, weighed.sum(0)
        optimiser.param_groups[0]["lr"] = rate * (1 - step / len(batches))
        optimiser.step()
        hidden_offset.lerp_(means[:size].mean(0), 0.02)
    return weight, *biases()
