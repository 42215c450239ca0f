"""Gibbs sweeps of RBMs with categorical visibles and with spins, and their plain rivals."""

import torch

from fastrbm import ops
from fastrbm.benchmark.workloads import bernoulli, fire


class OneHot:
    """A random model whose fields are of order 1, so that nearly every site changes in a sweep."""

    def __init__(self, sites, categories, n_hidden, chains, steps, draw=bernoulli):
        self.draw = draw
        self.weight = torch.randn(sites * categories, n_hidden) / max(sites, n_hidden) ** 0.5
        self.bias, self.hidden_bias = torch.randn(sites, categories) / 2, torch.zeros(n_hidden)
        self.start, self.steps = torch.randint(categories, (chains, sites)), steps

    def run_fastrbm(self):
        layers = ops.Categorical(self.bias), ops.Bernoulli(self.hidden_bias)
        return ops.gibbs((self.start, None), [self.weight], layers, steps=self.steps)[0]

    def marks(self, indices):
        visible = self.bias.new_zeros(*indices.shape, self.bias.shape[1])
        return visible.scatter_(2, indices.unsqueeze(2), 1).flatten(1)

    def probabilities(self, indices):
        hidden = self.draw(torch.addmm(self.hidden_bias, self.marks(indices), self.weight))
        logits = torch.addmm(self.bias.flatten(), hidden, self.weight.T)
        return logits.view(*indices.shape, -1).softmax(2)

    def by_running_sums(self, indices):
        sums = self.probabilities(indices).cumsum_(2)
        return torch.searchsorted(sums, torch.rand(*indices.shape, 1).mul_(sums[..., -1:])).squeeze(
            2
        )

    def by_multinomial(self, indices):
        return torch.multinomial(self.probabilities(indices).flatten(0, 1), 1).view_as(indices)

    def run_plain_torch(self, sweep=None):
        """By default it draws by running sums, which is faster than ``torch.multinomial``."""
        indices = self.start
        for _ in range(self.steps):
            indices = (sweep or self.by_running_sums)(indices)
        return indices


class Spins:
    def __init__(self, shape, chains):
        self.weight = torch.randn(shape) / max(shape) ** 0.5
        self.bias, self.hidden_bias = map(torch.zeros, shape)
        self.start = torch.randn(chains, shape[0]).sign()

    def run_fastrbm(self):
        layers = ops.Spin(self.bias), ops.Bernoulli(self.hidden_bias)
        return ops.gibbs((self.start, None), [self.weight], layers)[0]

    def run_plain_torch(self):
        hidden = fire(torch.addmm(self.hidden_bias, self.start, self.weight))
        logits = torch.addmm(self.bias, hidden, self.weight.T, beta=2, alpha=2)
        return fire(logits).mul_(2).sub_(1)
