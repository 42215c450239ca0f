"""AIS of a binary RBM, by fastrbm and in plain torch."""

import math
import warnings
from dataclasses import replace
from itertools import pairwise

import torch
from torch.nn.functional import softplus

import fastrbm
from fastrbm import ops
from fastrbm.partition.annealing import schedule


def plain_log_weights(workload, base, betas):
    """Follow Salakhutdinov and Murray from visibles of bias ``base``: two products a step."""
    weight, visible = workload.weight, workload.start
    gain, log_weights = workload.visible_bias - base, torch.zeros(len(visible), dtype=torch.float64)
    for before, after in pairwise(betas):
        field = torch.addmm(workload.hidden_bias, visible, weight)
        logits = after * field
        change = (softplus(logits) - softplus(before * field)).sum(1)
        log_weights += torch.addmv(change, visible, gain, alpha=after - before)
        hidden = workload.draw(logits)
        bias = torch.add(base, gain, alpha=after)
        visible = workload.draw(torch.addmm(bias, hidden, weight.T, alpha=after))
    return log_weights


def compiled_log_weights():
    """Return the same with each step compiled. Its betas are tensors, so one graph serves all."""

    @torch.compile(fullgraph=True)
    def step(workload, visible, base, before, after):
        gain, weight = workload.visible_bias - base, workload.weight
        field = torch.addmm(workload.hidden_bias, visible, weight)
        change = (softplus(after * field) - softplus(before * field)).sum(1)
        hidden = torch.bernoulli(torch.sigmoid(after * field))
        drawn = torch.bernoulli(torch.sigmoid(base + after * torch.addmm(gain, hidden, weight.T)))
        return drawn, change + (after - before) * (visible @ gain)

    def log_weights(workload, base, betas):
        visible, total = workload.start, torch.zeros(len(workload.start), dtype=torch.float64)
        for pair in pairwise(torch.tensor(betas)):
            visible, change = step(workload, visible, base, *pair)
            total += change
        return total

    return log_weights


def whole_estimates(workload, data, anneal=plain_log_weights):
    """Return calls that fit a base to ``data`` and estimate log Z, forwards only."""
    (n_chains, _), model = workload.start.shape, fastrbm.RBM(*workload.weight.shape)
    model.load_state_dict({name: getattr(workload, name) for name in model.state_dict()})

    def fused():
        with warnings.catch_warnings(action="ignore", category=fastrbm.AISWarning):
            options = {"n_steps": workload.steps, "n_chains": n_chains, "reverse": False}
            return torch.tensor(fastrbm.ais(model, data=data, **options).log_z)

    def plain():
        base = ((data.sum(0) + 1) / (len(data) + 2)).logit()
        start = torch.bernoulli(base.sigmoid().expand(n_chains, -1))
        betas = schedule(workload.steps).tolist()
        log_weights = anneal(replace(workload, start=start), base, betas)
        base_log_z = softplus(base).sum() + model.n_hidden * math.log(2)
        return base_log_z + log_weights.logsumexp(0) - math.log(n_chains)

    return fused, plain


def bare_steps(workload):
    """Return calls that only anneal, from fair coins."""
    base, betas = (
        torch.zeros_like(workload.visible_bias),
        torch.linspace(0.5, 1, workload.steps + 1),
    )
    layers = ops.Bernoulli(workload.visible_bias), ops.Bernoulli(workload.hidden_bias)
    given = (workload.start, None), [workload.weight], layers
    path, listed = (
        {"base": (ops.Bernoulli(base), ops.Bernoulli(0.0)), "betas": betas},
        betas.tolist(),
    )
    return lambda: ops.anneal(*given, **path)[1], lambda: plain_log_weights(workload, base, listed)
