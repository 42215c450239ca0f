"""Every kind of unit, below and above another layer, against sums and quadrature."""

import pytest
import torch
from quadrature import KINDS, Binomial, Exact
from torch.testing import assert_close

from fastrbm import ops

PAIRS = [("bernoulli", x) for x in KINDS] + [(x, "spin") for x in KINDS[2:]] + [KINDS[4:2:-1]]
every_pair = pytest.mark.parametrize("kinds", PAIRS, ids="-".join)


def exact_and_model(kinds):
    exact = Exact(kinds, (2, 2), torch.float32, scaled=True)
    return exact, (exact.weights, exact.stack.layers)


@every_pair
def test_samples_have_the_exact_moments(backend, kinds):
    exact, model = exact_and_model(kinds)
    state = ops.gibbs(exact.stack.blank(4000), *model, steps=6)
    assert exact.errors(*state).max() < 4.5
    wrong = ops.gibbs(exact.stack.blank(4000), [-x for x in model[0]], model[1], steps=1)
    assert exact.errors(*wrong).max() > 4.5


@every_pair
def test_free_energies_and_their_gradients_are_exact(backend, kinds):
    exact, (weights, layers) = exact_and_model(kinds)
    rows = torch.multinomial(exact.chances, 12, replacement=True)
    visible = exact.stack.typed(exact.even[0][rows])
    found = ops.free_energy(visible, weights[0], layers)
    wanted = layers[0].energy(visible).sum(1) - exact.odd_terms[rows]
    assert_close(found.double(), wanted, rtol=1e-5, atol=1e-5)
    leaves = [x for x in exact.stack.parameters() if x.is_leaf]
    grads = (torch.autograd.grad(x.sum(), leaves, retain_graph=True) for x in (found, wanted))
    assert_close(*grads, rtol=1e-4, atol=1e-4)


@every_pair
def test_annealing_finds_the_exact_log_z(backend, kinds):
    exact, model = exact_and_model(kinds)
    base = [x.unbiased() for x in exact.stack.units()]
    _, log_weights = ops.anneal(
        exact.stack.blank(2000), *model, base=base, betas=torch.linspace(0, 1, 9)
    )
    start = sum(x.log_partition(torch.zeros(())).sum() for x in base)
    weights = (log_weights + start - exact.log_z).exp()
    error = weights.std() / len(weights) ** 0.5
    assert error < 0.04
    assert abs(weights.mean() - 1) < 4 * error


@pytest.mark.parametrize("kind", KINDS)
def test_inputs_of_a_thousand_give_finite_results(backend, kind):
    exact, (weights, layers) = exact_and_model(("spin", kind))
    weight = (500 * weights[0].detach().sign()[:1].expand(2, -1)).requires_grad_()
    visible = torch.tensor([[1.0, 1], [-1, -1]])
    energy = ops.free_energy(visible, weight, layers)
    leaves = [x for x in exact.stack.parameters()[1:] if x.is_leaf]
    grads = torch.autograd.grad(energy.sum(), [weight, *leaves])
    state = ops.gibbs([visible, None], [weight], layers, steps=2)
    means = ops.mean_field([visible, None], [weight], layers, steps=1)
    assert all(x.isfinite().all() for x in (energy, *grads, *state, *means))


@pytest.mark.parametrize("input", [-49.0, -51.0, -990.0, -1e6])
def test_a_relu_unit_far_below_zero_has_the_moments_of_its_expansion(input):
    """There it is exponential, with corrections in powers of e = 1 / input²."""
    input = torch.tensor(input, dtype=torch.float64)
    mean, half_square = ops.ReLU(0.0, 1.0).mean_statistics(None, lambda: input)
    e = input**-2
    assert_close(mean, (1 - 2 * e + 10 * e**2) / -input, rtol=1e-7, atol=0)
    assert_close(-half_square, e * (1 - 5 * e + 37 * e**2), rtol=1e-7, atol=0)


def test_a_built_in_kind_cannot_be_given_another_distribution():
    with pytest.raises(TypeError, match=r"Derive it from ops\.Unit"):
        type("Flat", (ops.Bernoulli,), {"energy": Binomial.energy})


def variant(**members):
    return type("Variant", (Binomial,), members)


@pytest.mark.parametrize("name", ["energy", "log_partition", "mean", "sample"])
@pytest.mark.parametrize("keepdim", [False, True])
def test_a_method_that_sums_over_the_units_is_refused(name, keepdim):
    summed = variant(**{name: lambda *x: getattr(Binomial, name)(*x).sum(-1, keepdim)})
    state, model = [torch.ones(3, 3)] * 2, ([torch.ones(3, 3)], [summed(0.0, 2)] * 2)
    with pytest.raises(ValueError, match="must return a value for each unit"):
        ops.free_energy(state[0], model[0][0], model[1])
        ops.mean_field(state, *model, steps=1)
        ops.gibbs(state, *model)


@pytest.mark.parametrize("name", ["kind", "positive", "noise", "map"])
def test_a_name_that_the_base_class_uses_is_refused(name):
    with pytest.raises(TypeError, match=f"uses the name {name}"):
        variant(**{name: 1})
    layer = Binomial(0.0, 2).replace(**{name: 1})
    with pytest.raises(TypeError, match=f"uses the name {name}"):
        ops.free_energy(torch.ones(2), torch.ones(2, 2), [layer, ops.Spin(0.0)])


def test_slots_are_refused():
    with pytest.raises(TypeError, match="cannot have slots"):
        variant(__slots__=("bias",))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("_table", lambda x: torch.full((7,), x)),
        ("parts", lambda x: [torch.tensor(x)]),
        ("inner", lambda x: ops.Spin(x)),
        ("counts", lambda x: torch.tensor(int(x))),
    ],
)
def test_a_base_that_no_path_can_reach_is_refused(name, make):
    def anneal(start):
        layers, base = ([ops.Spin(0.0), Binomial(0.0, 2).replace(**{name: make(x)})] for x in start)
        ops.anneal([torch.ones(2), None], [torch.ones(2, 2)], layers, base=base, betas=[0, 1])

    anneal((1.0, 1.0))
    with pytest.raises(ValueError, match=rf"base\[1\]\.{name} must equal"):
        anneal((1.0, 0.0))
