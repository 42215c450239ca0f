"""The thread count never changes a bit of the CPU kernels' flows and spike-and-slab chains."""

import pytest
import torch
from flow_oracle import gradients, random_layer, random_made
from instruction_sets import each_set
from oracle import assert_identical, key
from slab_oracle import random_model

import fastrbm
from fastrbm import ops


def masked_linear(rows, n_in, n_out):
    tensors, options = random_layer([rows], n_in, n_out, activation="elu")
    grad = torch.randn(rows, n_out)
    return lambda: gradients(ops.masked_linear, tensors, grad, **options)


def gated_affine(rows, n, _):
    tensors, grads = torch.randn(3, rows, 4 * n), [torch.randn(rows, 4 * n), torch.randn(rows)]
    return lambda: gradients(ops.gated_affine, tensors, grads, inverse=True)


def made_inverse(rows, n, width):
    network, y = random_made(n // 4, (width, width)), torch.randn(rows, n // 4)
    return lambda: network.invert(y)


def spike_slab(rows, *sizes):
    model, start = random_model(*sizes, rows=(rows,)), torch.randn(rows, sizes[0])
    options = {"beta": torch.rand(rows), "clamp": torch.rand(start.shape) < 0.2, "steps": 2}
    return lambda: [
        ops.spike_slab_gibbs(start, *model, key=key(), **options),
        ops.spike_slab_anneal(start, *model, betas=[0, 0.5, 1], key=key()),
    ]


# Both sizes are large enough for the engine to wake its threads.
@pytest.mark.parametrize("sizes", [(3, 784, 500), (530, 130, 70)], ids=["few rows", "many rows"])
@pytest.mark.parametrize("workload", [masked_linear, gated_affine, made_inverse, spike_slab])
@each_set
def test_threads_change_no_bit(instruction_set, workload, sizes, set_threads):
    run = workload(*sizes)
    with fastrbm.backend("cpu", instruction_set=instruction_set):
        set_threads(1)
        expected = run()
        for threads in (2, 7):
            set_threads(threads)
            assert_identical(run(), expected)
