"""Tiny models with random parameters, and their laws written down from the definitions."""

import oracle
import torch

import fastrbm
from fastrbm import ops


def tiny(kind, n_visible=None, n_hidden=3, *, spread=0.8, upper=(2, 2)):
    """Return a model of the named class that `exact` can enumerate. Only a DBM has ``upper``."""
    sizes = n_visible or (2 if "Gaussian" in kind else 4), n_hidden
    model = getattr(fastrbm, kind)(*([[*sizes, *upper]] if kind in DEEP_KINDS else sizes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, spread if parameter.ndim == 2 else 0.3)
    return model


def parts(model):
    """Return the weights and the biases."""
    if hasattr(model, "weights"):
        return [*model.weights], [*model.biases]
    return [model.weight], [model.visible_bias, model.hidden_bias]


def defined(model):
    """Return the model for the oracle, from its parameters rather than from its methods."""
    weights, biases = parts(model)
    layers = [ops.Bernoulli(bias) for bias in biases]
    if model.domain.kind == "spin":
        layers[0] = ops.Spin(biases[0])
    if hasattr(model, "log_variance"):
        variance = model.log_variance.exp()
        layers[0] = ops.Gaussian(biases[0], variance, scale=1 / variance)
    return oracle.Model(weights, layers)


def exact_log_mass(model, row, observed=None):
    """Return the unnormalised log-probability of one row's observed units, and their posterior."""
    definition = defined(model).map(torch.Tensor.detach)
    observed = torch.ones(len(row), dtype=torch.bool) if observed is None else observed
    rest = [None] * len(definition.weights)
    posterior = oracle.Enumeration(definition, [row, *rest], [observed, *rest])
    return posterior.log_z, posterior


def exact(model):
    return oracle.Enumeration(defined(model).map(torch.Tensor.detach))


def two_clusters(n_rows, n_columns=12, noise=0.05):
    """Return noisy copies of a pattern and of its complement."""
    pattern = torch.arange(n_columns) % 2 == 0
    rows = pattern ^ (torch.rand(n_rows, 1) < 0.5)
    return (rows ^ (torch.rand(n_rows, n_columns) < noise)).float()


def likelihood(model, data):
    """Return the mean log-likelihood, or a deep model's lower bound on it."""
    score = getattr(model, "elbo", model.log_prob)
    return score(data, log_z=fastrbm.exact_log_z(model)).mean().item()


KINDS = ["RBM", "GaussianRBM"]
DEEP_KINDS = ["DBM", "GaussianDBM"]
ALL_KINDS = KINDS + DEEP_KINDS
