"""Whole training steps: sampling, gradient and update.

The RBM's and the DBM's in plain torch write the gradient out and update in place, which is faster
than autograd, unless their names say otherwise. fastrbm's go through autograd and a torch
optimiser, or else through ``descend``.
"""

import copy
from dataclasses import replace
from itertools import cycle

import torch
from torch.nn import functional

import fastrbm
from fastrbm.benchmark.workloads import (
    MeanFieldWorkload,
    Stack,
    TemperingWorkload,
    Workload,
    bernoulli,
    fire,
)


class Step:
    """Trains a copy of the model on one batch after another."""

    def __init__(self, model, batches, rate):
        self.model, self.batches, self.rate = copy.deepcopy(model), cycle(batches), rate


class AutogradStep(Step):
    """A subclass has a ``loss`` of a batch, and an ``optimiser``."""

    def __call__(self):
        loss = self.loss(next(self.batches))
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss


class FusedStep(AutogradStep):
    def __init__(self, model, batches, rate, sampler, optimiser=torch.optim.SGD, **options):
        super().__init__(model, batches, rate)
        self.loss = fastrbm.ContrastiveLoss(self.model, sampler, **options)
        self.optimiser = optimiser(self.model.parameters(), rate, fused=True)


class DescentStep(Step):
    def __init__(self, model, batches, rate, sampler):
        super().__init__(model, batches, rate)
        self.loss = fastrbm.ContrastiveLoss(self.model, sampler)

    def __call__(self):
        self.loss.descend(next(self.batches), rate=self.rate)
        return self.loss.phases.model[0]


class PlainRBMStep(Step):
    """PCD."""

    def __init__(self, model, batches, rate, sweeps, *, compiled=False, draw=bernoulli):
        super().__init__(model, batches, rate)
        tensors = (x.detach() for x in self.model.parameters())
        self.rbm, self.chains = Workload(*tensors, batches[0], sweeps, draw=draw), batches[0]
        rows = len(self.chains)
        self.shares = torch.tensor([rate, -rate]).repeat_interleave(rows) / rows
        self.sweep, self.update = (
            torch.compile(part, fullgraph=True) if compiled else part
            for part in (self.rbm.plain_sweep, self._update)
        )

    def _update(self, batch, chains):
        rbm, rows = self.rbm, torch.cat([batch, chains])
        means = torch.addmm(rbm.hidden_bias, rows, rbm.weight).sigmoid_().mul_(self.shares[:, None])
        rbm.weight.addmm_(rows.T, means)
        rbm.visible_bias.addmv_(rows.T, self.shares)
        rbm.hidden_bias.add_(means.sum(0))

    def __call__(self):
        for _ in range(self.rbm.steps):
            self.chains = self.sweep(self.chains)
        self.update(next(self.batches), self.chains)
        return self.chains


class PlainAutogradStep(AutogradStep):
    """PCD-1 for a loop that needs ``.grad``: the loss is the contrast of the free energies."""

    def __init__(self, model, batches, rate):
        super().__init__(model, batches, rate)
        self.parameters, self.chains = list(self.model.parameters()), batches[0]
        self.rbm = Workload(*(x.detach() for x in self.parameters), self.chains, 1, draw=fire)
        self.shares = torch.tensor([-1, 1]).repeat_interleave(len(self.chains)) / len(self.chains)
        self.optimiser = torch.optim.SGD(self.parameters, rate, fused=True)

    def loss(self, batch):
        weight, visible_bias, hidden_bias = self.parameters
        self.chains = self.rbm.plain_sweep(self.chains)
        rows = torch.cat([batch, self.chains])
        hidden = functional.softplus(torch.addmm(hidden_bias, rows, weight)).sum(1)
        return torch.addmv(hidden, rows, visible_bias) @ self.shares


class PlainGaussianStep(Step):
    """PCD-1 in a Gaussian RBM."""

    def __init__(self, model, batches, rate):
        super().__init__(model, batches, rate)
        self.parameters, self.chains = [x.detach() for x in self.model.parameters()], batches[0]
        self.signs = torch.tensor([rate, -rate]).repeat_interleave(len(self.chains)) / len(
            self.chains
        )

    def __call__(self):
        weight, mean, hidden_bias, log_variance = self.parameters
        variance = log_variance.exp()
        hidden = fire(torch.addmm(hidden_bias, self.chains / variance, weight))
        centres = torch.addmm(mean, hidden, weight.T)
        self.chains = centres.addcmul_(variance.sqrt(), torch.randn_like(centres))
        rows = torch.cat([next(self.batches), self.chains])
        inputs = rows / variance
        means = torch.addmm(hidden_bias, inputs, weight).sigmoid_().mul_(self.signs[:, None])
        move, offset = inputs.T @ means, rows.sub_(mean)
        mean.addcdiv_(self.signs @ offset, variance)
        log_variance.addcdiv_(self.signs @ offset.square_(), variance, value=0.5)
        log_variance.sub_(torch.linalg.vecdot(move, weight))
        weight.add_(move)
        hidden_bias.add_(means.sum(0))
        return self.chains


class PlainBinaryDeepStep(Step):
    """Mean field for the batch, and a sweep of the chains, in a binary DBM of three layers."""

    def __init__(self, model, batches, rate):
        super().__init__(model, batches, rate)
        model, rows = self.model.requires_grad_(False), len(batches[0])
        self.stack = Stack([*model.weights], [*model.biases])
        self.state = self.stack.random_state(rows)
        self.halves = [torch.full((rows, n), 0.5) for n in model.sizes[1:]]
        self.signs = torch.tensor([rate, -rate]).repeat_interleave(rows) / rows

    def __call__(self):
        stack, state, signs = self.stack, self.state, self.signs
        start = [next(self.batches), *self.halves]
        means = MeanFieldWorkload(stack, start, self.model.mean_field_steps).plain_means()
        for i in (1, 0, 2):
            state[i] = fire(stack.field(i, state, stack.biases[i]))
        state[1] = stack.field(1, state, stack.biases[1]).sigmoid_()
        rows = [*map(torch.cat, zip(means, state, strict=True))]
        for bias, x in zip(stack.biases, rows, strict=True):
            bias.addmv_(x.T, signs)
        middle = rows[1].mul_(signs[:, None])
        stack.weights[0].addmm_(rows[0].T, middle)
        stack.weights[1].addmm_(middle.T, rows[2])
        return state[0]


class PlainDeepStep(Step):
    """Mean field for the batch, and a round of tempering, in a Gaussian DBM."""

    def __init__(self, model, batches, rate, rungs, *, compiled=False):
        super().__init__(model, batches, rate)
        self.advance = torch.compile(self._advance, fullgraph=True) if compiled else self._advance
        self.model.requires_grad_(False)
        model, rows = self.model, len(batches[0])
        self.log_variance = model.log_variance
        self.stack = Stack([*model.weights], [*model.biases], model.log_variance.exp())
        self.state, self.parity = self.stack.random_state(rungs, rows), cycle((0, 1))
        self.ladder = TemperingWorkload(self.stack, list(self.state), 1)
        self.halves = [torch.full((rows, n), 0.5) for n in model.sizes[1:]]
        self.signs = torch.tensor([rate, -rate]).repeat_interleave(rows) / rows

    def __call__(self):
        self.state = self.advance(next(self.batches), self.state, next(self.parity))
        self.state[1::2] = [None] * len(self.state[1::2])
        return self.state[0]

    def _phases(self, batch, state, parity):
        self.stack.variance.copy_(self.log_variance.exp())
        self.ladder.start[:] = state
        means = MeanFieldWorkload(self.stack, [batch, *self.halves], self.model.mean_field_steps)
        return means.plain_means(), self.ladder.plain_rounds(parity)

    def _advance(self, batch, state, parity):
        stack, signs = self.stack, self.signs
        means, state = self._phases(batch, state, parity)
        # A swap leaves the odd layers behind, so they are taken at their means.
        samples = [x[-1] for x in state]
        inputs = [samples[0] / stack.variance, *samples[1:]]
        for i in range(1, len(samples), 2):
            samples[i] = stack.field(i, inputs, stack.biases[i]).sigmoid_()
        visible, *hidden = map(torch.cat, zip([batch, *means[1:]], samples, strict=True))

        inputs, offset = [visible / stack.variance, *hidden], visible - stack.biases[0]
        slope = offset / stack.variance
        spread = torch.addcmul(
            0.5 * offset * slope, inputs[0], hidden[0] @ stack.weights[0].T, value=-1
        )
        self.log_variance.addmv_(spread.T, signs)
        for bias, x in zip(stack.biases, [slope, *hidden], strict=True):
            bias.addmv_(x.T, signs)
        for weight, lower, upper in zip(stack.weights, inputs, hidden, strict=False):
            weight.addmm_(lower.T, upper * signs[:, None])
        return state


class PlainAutogradDeepStep(AutogradStep, PlainDeepStep):
    """The same for a loop that needs ``.grad``."""

    def __init__(self, model, batches, rate, rungs):
        super().__init__(model, batches, rate, rungs)
        self.optimiser = torch.optim.SGD(self.model.requires_grad_().parameters(), rate, fused=True)
        self.shares = torch.tensor([-1, 1]).repeat_interleave(len(batches[0])) / len(batches[0])

    def loss(self, batch):
        stack = replace(self.stack, variance=self.log_variance.exp())
        with torch.no_grad():
            means, self.state = self._phases(batch, self.state, next(self.parity))
        pairs = zip([batch, *means[1:]], self.state, strict=True)
        rows = [None if i % 2 else torch.cat([x, y[-1]]) for i, (x, y) in enumerate(pairs)]
        self.state[1::2] = [None] * len(self.state[1::2])
        mass = (rows[0] - stack.biases[0]).square() @ (-0.5 / stack.variance)
        rows[0] = rows[0] / stack.variance
        for i, bias in enumerate(stack.biases[1:], 1):
            own = (
                functional.softplus(stack.field(i, rows, bias)).sum(1) if i % 2 else rows[i] @ bias
            )
            mass = mass + own
        return mass @ self.shares


class PlainFlowStep(AutogradStep):
    """CD-1 and Adam on a pIAF-GRBM of one step with ReLUs, by autograd. The masks are made once."""

    def __init__(self, model, batches, rate):
        super().__init__(model, batches, rate)
        (self.flow,) = self.model.flow
        self.masks = [
            (layer.out_degrees[:, None] >= layer.in_degrees + layer.strict).float()
            for layer in self.flow.encoder.layers
        ]
        self.optimiser = torch.optim.Adam(self.model.parameters(), rate, fused=True)

    def _made(self, network, x):
        for layer, mask in zip(network.layers, self.masks, strict=True):
            x = functional.linear(x, layer.weight * mask, layer.bias)
            x = x if layer.strict else x.relu_()
        return x[:, ::2], x[:, 1::2]

    def loss(self, batch):
        shift, logit = self._made(self.flow.encoder, batch)
        log_gate, base = functional.logsigmoid(logit), self.model.base
        y = torch.addcmul(batch, batch - shift, (-logit).exp())
        own_shift, own_logit = self._made(self.flow.decoder, y.detach())
        distance = (functional.logsigmoid(own_logit) - log_gate.detach()).abs()
        distance = distance + (own_shift - shift.detach()).abs()
        variance, parameters = base.log_variance.exp(), (base.visible_bias, base.hidden_bias)
        with torch.no_grad():
            samples = Workload(base.weight, *parameters, y, 1, variance, fire).plain_sweep(y)
        both = torch.cat([y, samples])
        field = torch.addmm(base.hidden_bias, both / variance, base.weight)
        energy = (0.5 / variance * (both - base.visible_bias).square()).sum(1)
        of_data, of_samples = (energy - functional.softplus(field).sum(1)).chunk(2)
        return (of_data - of_samples + (log_gate + distance).sum(1)).mean()


def scikit_learn_step(model, batches, rate):
    """Its PCD-1 keeps the hidden units, and so takes one product less."""
    from sklearn.neural_network import BernoulliRBM

    arrays = cycle([batch.numpy() for batch in batches])
    rbm = BernoulliRBM(model.n_hidden, learning_rate=rate, batch_size=len(batches[0]))
    rbm.partial_fit(next(arrays))
    rbm.components_ = model.weight.detach().T.numpy().copy(order="F")
    rbm.intercept_visible_ = model.visible_bias.detach().numpy().copy()
    rbm.intercept_hidden_ = model.hidden_bias.detach().numpy().copy()

    def step():
        rbm.partial_fit(next(arrays))
        return torch.from_numpy(rbm.intercept_hidden_)

    return step
