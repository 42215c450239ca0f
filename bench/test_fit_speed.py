"""A whole run of `fit` against a loop in plain torch, over many shapes."""

import page
import pytest
import torch
from grids import ratio, rough_ratio

import fastrbm
from fastrbm.benchmark.workloads import Workload, fire

SHAPES = (16, 16), (100, 37), (4096, 16), (16, 4096), (784, 500)
BATCHES = 1, 17, 130, 1024
RATE = 1e-3


def plain_fit(shape, data, size, n_chains):
    """Make an epoch of PCD-10 by Adam on the centred gradient, which is written out."""
    weight, offset = 0.01 * torch.randn(shape), data.mean(0)
    visible_bias, hidden_bias = offset.logit(1e-3), torch.zeros(shape[1])
    parameters, hidden_offset = (weight, visible_bias, hidden_bias), torch.full(shape[1:], 0.5)
    optimiser = torch.optim.Adam(parameters, RATE, fused=True)
    shares = torch.tensor([-1 / size] * size + [1 / n_chains] * n_chains)
    chains, batches = (
        data[torch.arange(n_chains) % len(data)],
        torch.randperm(len(data)).split(size),
    )
    for step, indices in enumerate(batches):
        biases = (
            torch.addmv(visible_bias, weight, hidden_offset, alpha=-1),
            torch.addmv(hidden_bias, weight.T, offset, alpha=-1),
        )
        chains = Workload(weight, *biases, chains, 10, draw=fire).run_plain_torch()
        rows = torch.cat([data[indices], chains])
        means = torch.addmm(biases[1], rows, weight).sigmoid_()
        weighed = (means - hidden_offset).mul_(shares[:, None])
        weight.grad = rows.sub_(offset).T @ weighed
        visible_bias.grad, hidden_bias.grad = shares @ rows, weighed.sum(0)
        optimiser.param_groups[0]["lr"] = RATE * (1 - step / len(batches))
        optimiser.step()
        hidden_offset.lerp_(means[:size].mean(0), 0.02)
    return weight


def runs(shape, size, **options):
    n_chains = max(size, 128)  # The fewest that `fit` takes by default
    steps = min(max(2**28 // (n_chains * shape[0] * shape[1]), 5), 100)
    data = torch.rand(steps * size, shape[0]).round()

    def fused():
        model = fastrbm.RBM(*shape)
        given = {"batch_size": size, "n_chains": n_chains, "learning_rate": RATE, **options}
        fastrbm.fit(model, data, epochs=1, progress=False, **given)
        return model.weight

    return fused, lambda: plain_fit(shape, data, size, n_chains)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_fit(shape, tables, cell):
    row = {"Units": f"{shape[0]} × {shape[1]}"}
    for size in BATCHES:
        alike = cell(ratio(*runs(shape, size, reweight=False, jump=False)), "`fit`", shape, size)
        row[f"{size:,}"] = f"{alike} ({page.number(rough_ratio(*runs(shape, size)))})"
    tables["fit"].append(row)
