"""The loss of a small Gaussian RBM or DBM, which is one node of autograd."""

import copy

import pytest
import torch
from instruction_sets import each_set
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastrbm
from fastrbm.ops import _stack_contrast

CLOSE = {"rtol": 1e-5, "atol": 1e-5, "check_dtype": False}


def transposed(model):
    """Keep a tiny RBM from the native loop."""
    model.weight.data = model.weight.data.T.contiguous().T
    return model


MODELS = {
    "Gaussian RBM": lambda: fastrbm.GaussianRBM(7, 5),
    "transposed": lambda: transposed(fastrbm.GaussianRBM(7, 5)),
    "fixed variance": lambda: fastrbm.GaussianRBM(7, 5, learn_variance=False),
    "two layers": lambda: fastrbm.DBM([7, 5]),
    "three layers": lambda: fastrbm.DBM([7, 5, 4]),
    "four layers": lambda: fastrbm.GaussianDBM([7, 5, 4, 3]),
    "five layers": lambda: fastrbm.GaussianDBM([7, 5, 4, 3, 6]),
}


def made(name):
    model = MODELS[name]()
    for tensor in model.state_dict().values():
        tensor.normal_(0, 0.4)
    return model


def is_one_node(value):
    return "Contrast" in value.grad_fn.name()


def derivatives(value, inputs):
    """Return the value, its gradient, and that of the gradient's square."""
    plain = torch.autograd.grad(-2 * value, inputs, retain_graph=True)
    first = torch.autograd.grad(value, inputs, create_graph=True)
    square = sum(x.square().sum() for x in first)
    return value, plain, first, torch.autograd.grad(square, inputs, materialize_grads=True)


@pytest.mark.parametrize(("rows", "chains"), [(1, 1), (9, 4)])
@pytest.mark.parametrize("name", MODELS)
def test_it_has_the_derivatives_of_float64(name, rows, chains):
    model, batch = made(name), torch.rand(rows, 7, requires_grad=True)
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(), n_chains=chains, reweight=True)
    value = loss(batch)
    assert is_one_node(value)
    assert ("Tiny" in value.grad_fn.name()) == (name in ("Gaussian RBM", "fixed variance"))
    wide, inputs = copy.deepcopy(model).double(), batch.detach().double().requires_grad_()
    data, samples = ([x.double() for x in state] for state in (loss.phases.data, loss.phases.model))
    expected = wide.state_energy([inputs, *data[1:]]).mean() - wide.state_energy(samples).mean()
    assert_close(
        derivatives(value, [batch, *model.parameters()]),
        derivatives(expected, [inputs, *wide.parameters()]),
        **CLOSE,
    )


@pytest.mark.parametrize("case", ["plain", "frozen", "tied", "hooked", "large"])
@pytest.mark.parametrize("kind", [fastrbm.DBM, fastrbm.GaussianDBM])
def test_descend_takes_the_step_of_autograd(kind, case):
    model, batch = kind([6, *[520 if case == "large" else 6] * 2]), torch.rand(5, 6)
    model.biases[1].requires_grad_(case != "frozen")
    if case == "tied":
        model.weights[1] = model.weights[0]
    twin = copy.deepcopy(model)
    for own in (model, twin) if case == "hooked" else ():
        own.weights[0].register_hook(lambda grad: 3 * grad)
    torch.manual_seed(1)
    fastrbm.ContrastiveLoss(model, fastrbm.Gibbs()).descend(batch, rate=0.1)
    torch.manual_seed(1)
    fastrbm.ContrastiveLoss(twin, fastrbm.Gibbs())(batch).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_close(model.state_dict(), twin.state_dict(), **CLOSE)


@pytest.mark.parametrize("reuses_means", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_descend_continues_its_chains_without_autograd(monkeypatch, name, reuses_means):
    model, batches = made(name), torch.rand(3, 5, 7)
    model.mean_field_steps = 1  # far from a fixed point, where any order of layers would do
    if reuses_means:
        monkeypatch.setattr(_stack_contrast, "_WORTH_SPARING", 0)
        monkeypatch.setattr(_stack_contrast.native, "descend_deep", lambda *_: False)
    twin = copy.deepcopy(model)
    own, other = (fastrbm.ContrastiveLoss(x, fastrbm.ParallelTempering(3)) for x in (model, twin))
    optimiser = torch.optim.SGD(twin.parameters(), 0.05)
    monkeypatch.setattr(torch.autograd, "grad", None)
    for seed, batch in enumerate(batches):
        torch.manual_seed(seed)
        own.descend(batch, rate=0.05)
        torch.manual_seed(seed)
        optimiser.zero_grad()
        other(batch).backward()
        optimiser.step()
    assert_close(model.state_dict(), twin.state_dict(), **CLOSE)
    assert_close(own.chains["chains"], other.chains["chains"], **CLOSE)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (130, 330, 1), (17, 64, 200, 65), (300, 16, 128, 5, 70)]
)
@pytest.mark.parametrize(("rows", "chains"), [(1, 1), (3, 8), (12, 12)])
@each_set
def test_a_few_rows_descend_natively_at_any_width(
    instruction_set, monkeypatch, set_threads, sizes, rows, chains
):
    start, batch = fastrbm.DBM(sizes), torch.rand(rows, sizes[0])
    for tensor in start.state_dict().values():
        tensor.normal_(0, 0.1)
    monkeypatch.setattr(_stack_contrast, "_Rows", None)
    for threads in (1, 3):
        set_threads(threads)
        model = copy.deepcopy(start)
        loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(), n_chains=chains)
        with fastrbm.backend("cpu", instruction_set=instruction_set):
            loss.descend(batch, rate=0.5)
        wide = copy.deepcopy(start).double()
        phases = loss.phases.data, loss.phases.model
        data, samples = ([x.double() for x in state] for state in phases)
        (wide.state_energy(data).mean() - wide.state_energy(samples).mean()).backward()
        torch.optim.SGD(wide.parameters(), 0.5).step()
        assert_close(model.state_dict(), wide.state_dict(), **CLOSE)


@pytest.mark.parametrize("hiddens", [5, 1200])
def test_a_wrapped_machines_features_are_those_of_its_rows(hiddens):
    model, batch = fastrbm.PIAF(fastrbm.GaussianRBM(7, hiddens), hidden=(8,)), torch.randn(3, 7)
    for tensor in model.base.state_dict().values():
        tensor.normal_(0, 0.4)
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(), n_chains=2, persistent=True)
    value = loss(batch)
    rows, features = loss.phases.data
    assert_close((rows, features), (model.encode(batch)[0], model.base(rows)))
    features.fill_(torch.nan)
    assert torch.autograd.grad(value, model.base.weight)[0].isfinite().all()


@pytest.mark.parametrize("name", ["Gaussian RBM", "transposed"])
def test_a_batch_may_be_overwritten_before_the_backward_pass(name):
    model, batch, found = made(name), torch.rand(3, 7), []
    for create_graph in (False, True):
        torch.manual_seed(1)
        value = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())(rows := batch.clone())
        rows.mul_(not create_graph)
        found.append(torch.autograd.grad(value, [*model.parameters()], create_graph=create_graph))
    assert_close(*found, **CLOSE)


def test_an_energy_that_is_replaced_is_used():
    model = made("three layers")
    model.state_energy = lambda state: 0 * model.weights[0].sum().expand(len(state[0]))
    assert fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())(torch.rand(3, 7)) == 0


@pytest.mark.parametrize("layer", [0, 1])
def test_a_bias_of_the_wrong_length_is_named(layer):
    model = made("three layers")
    model.biases[layer].data = torch.zeros(2)
    with pytest.raises(ValueError, match=rf"layers\[{layer}\].bias must broadcast"):
        model(torch.ones(2, 7))


def test_a_step_before_the_backward_pass_is_noticed():
    model = made("four layers")
    value = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())(torch.rand(3, 7))
    with torch.no_grad():
        model.weights[0] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        value.backward()


@pytest.mark.parametrize("way", ["checkpoint", "autocast"])
def test_a_wrapped_call_has_the_same_gradient(way):
    model, batch = made("four layers"), torch.rand(3, 7)
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(), persistent=False)

    def gradient(call):
        torch.manual_seed(1)
        return torch.autograd.grad(call(batch), [*model.parameters()])

    expected = gradient(loss)
    with torch.autocast("cpu", enabled=way == "autocast"):
        found = gradient(
            loss if way == "autocast" else lambda x: checkpoint(loss, x, use_reentrant=False)
        )
    assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("learned", [True, False])
@pytest.mark.parametrize(
    ("shape", "rows", "chains", "native"),
    [
        ((1, 1), 1, 1, True),
        ((131, 67), 9, 20, True),
        ((70, 17), 150, 201, True),
        ((300, 200), 100, 100, False),
        ((1100, 1000), 2, 3, False),
    ],
    ids=str,
)
def test_a_gaussian_rbm_descends_as_in_float64(monkeypatch, shape, rows, chains, native, learned):
    model = fastrbm.GaussianRBM(*shape, learn_variance=learned)
    for x in model.state_dict().values():
        x.normal_(0, 0.4 if x.ndim == 1 else max(shape) ** -0.5)
    loss, batch = (
        fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(), n_chains=chains),
        torch.randn(rows, shape[0]),
    )
    loss(batch)
    monkeypatch.setattr(loss, "_draw", None)
    if native:
        monkeypatch.setattr(_stack_contrast, "descend_stack", None)
    wide, versions = copy.deepcopy(model).double(), [x._version for x in model.parameters()]
    loss.descend(batch, rate=0.1)
    energies = (wide.free_energy(x.double()).mean() for x in (batch, loss.chains[0]))
    torch.sub(*energies).backward()
    torch.optim.SGD(wide.parameters(), 0.1).step()
    assert_close(model.state_dict(), wide.state_dict(), **CLOSE)
    assert all(x._version > old for x, old in zip(model.parameters(), versions, strict=True))


@pytest.mark.parametrize(
    ("sizes", "rows", "chains", "case"),
    [
        ([1, 1], 1, 1, "native"),
        ([7, 5, 19], 9, 4, "native"),
        ([1, 9, 1, 17], 3, 8, "native"),
        ([3, 4, 8, 2, 30], 2, 5, "native"),
        ([7, 5, 19], 90, 4, "many rows"),
        ([7, 5, 19], 9, 4, "transposed"),
    ],
    ids=str,
)
def test_a_small_dbm_descends_as_in_float64(monkeypatch, sizes, rows, chains, case):
    model, batch = fastrbm.DBM(sizes), torch.rand(sizes[0], 2 * rows).T[::2]
    for x in model.state_dict().values():
        x.normal_()
    if case == "transposed":
        model.weights[1].data = model.weights[1].data.T.contiguous().T
    if case == "native":
        monkeypatch.setattr(_stack_contrast, "_Rows", None)
    wide, versions = copy.deepcopy(model).double(), [x._version for x in model.parameters()]
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(), n_chains=chains)
    loss.descend(batch, rate=0.1)
    states = ([x.double() for x in state] for state in (loss.phases.data, loss.phases.model))
    torch.sub(*(wide.state_energy(state).mean() for state in states)).backward()
    torch.optim.SGD(wide.parameters(), 0.1).step()
    assert_close(model.state_dict(), wide.state_dict(), **CLOSE)
    assert all(x._version > old for x, old in zip(model.parameters(), versions, strict=True))


@pytest.mark.parametrize("rows", [5, 300])
@pytest.mark.parametrize("width", [4, 9000])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_gaussian_rbm_does_not_descend_on_a_bad_batch(rows, width, value):
    model, batch = fastrbm.GaussianRBM(7, width), torch.randn(rows, 7)
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())
    loss(batch)
    before, batch[3, 2] = copy.deepcopy(model.state_dict()), value
    with pytest.raises(ValueError, match="row 3, column 2"):
        loss.descend(batch, rate=0.1)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_many_rows_give_the_derivatives_of_the_ops():
    model, batch = made("Gaussian RBM"), torch.randn(100, 7)
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())
    value, learned = loss(batch), [*model.parameters()]
    expected = model.free_energy(batch).mean() - model.free_energy(loss.chains[0]).mean()
    assert is_one_node(value)
    assert_close(derivatives(value, learned), derivatives(expected, learned), **CLOSE)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("name", ["three layers", "four layers", "five layers"])
def test_mean_field_is_the_same_with_and_without_a_gradient(name, steps):
    model, batch = made(name), torch.rand(5, 7)
    expected = model.mean_field(batch, steps=steps)
    with torch.no_grad():
        assert_close(model.mean_field(batch, steps=steps), expected, **CLOSE)


def test_offsets_whose_squares_overflow_leave_the_step_finite():
    model, batch = made("four layers"), torch.randn(80, 7)
    model.log_variance.data.fill_(87)
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())
    assert loss(batch).isfinite()
    loss.descend(batch, rate=0.1)
    assert all(x.isfinite().all() for x in model.parameters())


def test_no_sweeps_of_mean_field_are_refused_on_both_ways():
    model, batch = made("three layers"), torch.rand(5, 7)
    model.mean_field_steps, loss = 0, fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())
    for call in (loss, lambda x: loss.descend(x, rate=0.1)):
        with pytest.raises(ValueError, match="mean_field_steps must be at least 1"):
            call(batch)


@pytest.mark.parametrize("name", ["three layers", "five layers"])
@pytest.mark.parametrize(
    ("key", "named"), [("weights.1", r"weights\[1\]"), ("biases.2", r"layers\[2\].bias")]
)
def test_mean_field_names_a_bad_parameter_by_its_place_in_the_model(name, key, named):
    model = made(name)
    model.state_dict()[key].view(-1)[1] = torch.nan
    with torch.no_grad(), pytest.raises(ValueError, match=named):
        model.mean_field(torch.rand(4, 7))
