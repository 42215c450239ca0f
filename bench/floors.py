"""The arithmetic that a job cannot avoid, counted in multiply-adds of one lane.

A vector unit does one such operation in the time of any other, so a large matrix product gives the
machine's rate. Memory traffic, packing, the optimiser and Python count as free.
"""

from dataclasses import dataclass

import torch

from fastrbm import ops
from fastrbm.benchmark.timing import summarise, take_turns

# Philox takes 30 operations for a word, and a logistic or normal draw from it about 24 more.
DRAW = 54
# One exponential and what goes with it: a mean, or a term of a log-weight.
EXPONENTIAL = 16
# Tables of the subset sums of four rows leave an addition for every fourth weight.
TABLES = 0.25
# Sums between binary layers take half a lane, unless they must also give a log-weight.
COARSE = 0.5

PEAK_SIZE = 1536


@dataclass(frozen=True)
class Product:
    """A product that plain torch makes ``times`` times, of which fastrbm needs ``share``."""

    rows: int
    inputs: int
    outputs: int
    times: int = 1
    share: float = 1.0

    @property
    def operations(self):
        return self.rows * self.inputs * self.outputs * self.times * self.share


def bare(products):
    """Return a call that makes the products densely, and nothing else."""
    pairs = [(torch.rand(x.rows, x.inputs), torch.rand(x.inputs, x.outputs)) for x in products]

    def run():
        for product, pair in zip(products, pairs, strict=True):
            for _ in range(product.times):
                result = torch.mm(*pair)
        return result

    return run


def peaks():
    """Return a large product by each of torch's libraries. Which is faster depends on the chip."""
    calls = {"BLAS": bare([Product(PEAK_SIZE, PEAK_SIZE, PEAK_SIZE)])}
    if torch.backends.mkldnn.is_available():
        square = torch.rand(PEAK_SIZE, PEAK_SIZE).to_mkldnn()
        calls["oneDNN"] = lambda: torch._C._nn.mkldnn_linear(square, square)
    return calls


def blas_share():
    """Return the rate of plain torch's products, as a part of that of the fastest."""
    return 1 / max(x.speedup for x in summarise(take_turns(peaks(), 21), "BLAS"))


def share_of(now, before=None):
    """Return the part of a product that is left if a layer is binary: by lists, or by tables."""
    counts = now.mean(-1)
    if before is not None:
        counts = counts.minimum((now != before).float().mean(-1))
    return counts.clamp(max=TABLES).mean().item()


def sweeps(workload, beta=None):
    """Return the products of a workload's sweeps, with the densities that its chains show.

    With ``beta`` they are those of annealing or tempering.
    """
    widths, beta = ((COARSE, COARSE), 1.0) if beta is None else ((COARSE, 1.0), beta)
    (rows, visibles), hiddens = workload.start.shape, len(workload.hidden_bias)
    layers = [ops.Bernoulli(beta * bias) for bias in (workload.visible_bias, workload.hidden_bias)]
    shares = [1.0, TABLES]
    if workload.variance is None:
        layers[0] = ops.Bernoulli(layers[0].bias, scale=beta)
        before = ops.gibbs((workload.start, None), [workload.weight], layers, steps=workload.steps)
        now = ops.gibbs(before, [workload.weight], layers)
        shares = [
            width * share_of(x, y if workload.steps > 1 else None)
            for width, x, y in zip(widths, now, before, strict=True)
        ]
    sizes = (visibles, hiddens), (hiddens, visibles)
    return [
        Product(rows, *size, workload.steps, share)
        for size, share in zip(sizes, shares, strict=True)
    ]


def draws(workload, exponentials=0):
    """Return the operations of the draws, with so many more exponentials for each visible."""
    (rows, visibles), hiddens = workload.start.shape, len(workload.hidden_bias)
    return (
        rows
        * workload.steps
        * (DRAW * (visibles + hiddens) + EXPONENTIAL * exponentials * visibles)
    )
