"""The spike-and-slab free energy against quadrature over the slabs."""

import math

import pytest
import slab_oracle
import torch
from slab_oracle import Enumeration, Model, free_energy_by_quadrature, random_model
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from fastrbm import ops

each_form = pytest.mark.parametrize("modulated", [False, True], ids=["plain", "modulated"])


@each_form
@pytest.mark.parametrize("beta", [None, 0, 0.4])
def test_it_sums_over_the_spikes_and_integrates_over_the_slabs(modulated, beta):
    model, rows = random_model(3, 2, modulated=modulated).double(), 2 * torch.randn(3, 3).double()
    tempered = model if beta is None else model.tempered(beta)
    expected = torch.stack([free_energy_by_quadrature(row, tempered) for row in rows])
    close = {"rtol": 1e-12, "atol": 1e-12}
    assert_close(ops.spike_slab_free_energy(rows, *model, beta=beta), expected, **close)
    assert_close(slab_oracle.free_energy(rows, tempered), expected, **close)


@each_form
def test_its_integral_over_the_visibles_is_the_enumerated_z(modulated):
    model = random_model(2, 3, modulated=modulated).double()
    grid = torch.cartesian_prod(*[torch.arange(-20, 20, 0.25).double()] * 2)
    log_z = (-ops.spike_slab_free_energy(grid, *model)).logsumexp(0) + 2 * math.log(0.25)
    assert log_z.item() == pytest.approx(Enumeration(model).log_z, abs=1e-9)


def test_each_row_may_have_its_own_beta_and_bias():
    model, visible, beta = random_model(70, 33, rows=(2, 1)), torch.randn(70), torch.rand(3)
    expected = slab_oracle.free_energy(visible.double(), model.double(), beta.double()[:, None])
    assert expected.shape == (2, 3)
    assert_close(ops.spike_slab_free_energy(visible, *model, beta=beta), expected.float())


def test_numbers_stand_for_constant_parameters():
    weight, visible = torch.randn(3, 2), torch.randn(4, 3)
    model = Model.of(weight, torch.full((3,), 2.0), torch.full((2,), -0.5), torch.zeros(2))
    actual = ops.spike_slab_free_energy(visible, weight, ops.SpikeSlab(2, -0.5))
    assert_close(actual, slab_oracle.free_energy(visible, model))


def test_large_logits_and_dead_spikes_give_finite_values_and_gradients():
    model = random_model(5, 3).having(spike_bias=torch.tensor([-math.inf, -500.0, 500.0]))
    tensors = [x.requires_grad_() for x in (100 * torch.randn(4, 5), *model.tensors())]
    actual = ops.spike_slab_free_energy(tensors[0], *model)
    assert_close(actual, slab_oracle.free_energy(tensors[0].double(), model.double()).float())
    assert all(x.isfinite().all() for x in torch.autograd.grad(actual.sum(), tensors))


def test_first_and_second_derivatives_match_differences():
    model = random_model(3, 2, rows=(2,))
    tensors = [torch.rand(2), torch.randn(2, 3), *model.tensors()]
    tensors = [x.double().requires_grad_() for x in tensors]

    def free_energy(beta, visible, *model):
        return ops.spike_slab_free_energy(visible, *Model.of(*model), beta=beta)

    assert gradcheck(free_energy, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(free_energy, tensors, fast_mode=True)
