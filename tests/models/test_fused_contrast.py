"""The loss of a binary RBM on sparse rows, which one CPU kernel gives with its gradient."""

import copy
import math

import pytest
import torch
from layouts import among_junk, transposed
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastrbm

CLOSE = {"rtol": 1e-5, "atol": 1e-5, "check_dtype": False}


def sparse_rbm(n_visible=70, n_hidden=67, kind=fastrbm.RBM):
    model = kind(n_visible, n_hidden)
    with torch.no_grad():
        model.weight.normal_(0, 1 / math.sqrt(n_hidden))
        model.visible_bias.normal_(-2.5, 0.3)
        model.hidden_bias.normal_()
    return model


def sparse_rows(*shape):
    return (torch.rand(shape) < 0.15).float()


def is_fused(value):
    return "Contrast" in value.grad_fn.name()


def exact(loss):
    """Return the loss over its last phases in float64, and the parameters that that depends on."""
    model, phases = copy.deepcopy(loss.model).double(), loss.phases
    with fastrbm.backend("reference"):
        of_data, of_samples = (
            model.free_energy(x[0].double()) for x in (phases.data, phases.model)
        )
    log_weights = torch.zeros(len(of_samples)) if phases.log_weights is None else phases.log_weights
    return of_data.mean() - log_weights.double().softmax(0) @ of_samples, [*model.parameters()]


@pytest.mark.parametrize(
    ("sizes", "rows", "chains", "layout"),
    [
        ((70, 67), 5, 130, torch.clone),
        ((64, 64), 64, 64, transposed),
        ((131, 1), 65, 1, among_junk),
        ((9, 200), 300, 257, torch.clone),
        ((70, 67), 2, 2100, among_junk),
        ((70, 67), 1700, 1, transposed),
    ],
)
def test_it_has_the_value_and_the_gradient_of_float64(backend, sizes, rows, chains, layout):
    model = sparse_rbm(*sizes)
    for parameter in model.parameters():
        parameter.data = layout(parameter.data)
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(), n_chains=chains, reweight=True)
    for factor in (1, 1, -0.5):
        value = loss(layout(sparse_rows(rows, sizes[0])))
        expected, parameters = exact(loss)
        assert is_fused(value) == (backend == "cpu")
        assert_close(value, expected, **CLOSE | {"atol": 1e-4})
        found = torch.autograd.grad(factor * value, [*model.parameters()])
        assert_close(found, torch.autograd.grad(factor * expected, parameters), **CLOSE)
        with torch.no_grad():
            model.visible_bias += 0.1 * torch.randn(sizes[0])
    assert chains == 1 or loss.phases.log_weights.std() > 0.01


@pytest.mark.parametrize("layout", [torch.clone, transposed])
@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize(
    ("sizes", "rows", "chains"),
    [
        ((1, 1), 1, 1),
        ((131, 70), 1, 1),
        ((7, 331), 60, 68),
        ((400, 333), 3, 8),
        ((300, 400), 20, 21),
    ],
    ids=str,
)
def test_a_few_rows_are_fused_however_dense(sizes, rows, chains, grey, layout):
    model = sparse_rbm(*sizes)
    model.weight.data = layout(model.weight.data)
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(), n_chains=chains)
    for _ in range(2):
        value = loss(among_junk((torch.rand if grey else sparse_rows)(rows, sizes[0])))
        expected, parameters = exact(loss)
        assert is_fused(value)
        assert_close(value, expected, **CLOSE | {"atol": 1e-4})
        found = torch.autograd.grad(value, [*model.parameters()])
        assert_close(found, torch.autograd.grad(expected, parameters), **CLOSE)


def test_it_can_be_differentiated_again_and_twice():
    model = sparse_rbm()
    loss, parameters = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs()), [*model.parameters()]
    value = loss(sparse_rows(20, 70))
    assert is_fused(value)
    expected, wide = exact(loss)
    first = torch.autograd.grad(expected, wide, create_graph=True)
    for _ in range(2):
        (3 * value).backward(retain_graph=True)
    assert_close([x.grad / 6 for x in parameters], first, **CLOSE)

    def curvature(gradients, inputs):
        return torch.autograd.grad(
            sum(x.square().sum() for x in gradients), inputs, materialize_grads=True
        )

    found = torch.autograd.grad(value, parameters, create_graph=True)
    assert_close(curvature(found, parameters), curvature(first, wide), **CLOSE)


@pytest.mark.parametrize("rows", [6, 350])
def test_threads_change_no_bit(set_threads, rows):
    model, batch, results = sparse_rbm(300, 200), sparse_rows(rows, 300), []
    for threads in (1, 2, 5):
        set_threads(threads)
        torch.manual_seed(1)
        value = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())(batch)
        assert is_fused(value)
        results.append([value, *torch.autograd.grad(value, [*model.parameters()])])
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


class Penalised(fastrbm.RBM):
    def free_energy(self, visible):
        return super().free_energy(visible) + (visible @ self.weight).square().sum(-1)


@pytest.mark.parametrize(
    "case", ["grey", "dense", "dense end", "learned rows", "subclass", "frozen bias"]
)
def test_what_the_kernel_cannot_serve_is_right_too(case):
    model = sparse_rbm(kind=Penalised if case == "subclass" else fastrbm.RBM)
    batch = sparse_rows(200, 70)
    dense_end = torch.cat([*[batch] * 4, 1 - batch])
    batch = {"grey": batch / 2, "dense": 1 - batch, "dense end": dense_end}.get(case, batch)
    batch.requires_grad_(case == "learned rows")
    model.visible_bias.requires_grad_(case != "frozen bias")
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())
    value = loss(batch)
    expected, parameters = exact(loss)
    assert is_fused(value) == (case not in ("learned rows", "subclass"))
    (value + expected).backward()
    assert_close([x.grad for x in model.parameters()], [x.grad for x in parameters], **CLOSE)
    assert (batch.grad is not None) == (case == "learned rows")


def test_many_dense_rows_go_through_the_free_energy():
    loss = fastrbm.ContrastiveLoss(sparse_rbm(600, 500), fastrbm.Gibbs())
    for _ in range(2):
        value = loss(1 - sparse_rows(230, 600))
        expected, parameters = exact(loss)
        assert not is_fused(value)
        found = torch.autograd.grad(value, [*loss.parameters()])
        assert_close(found, torch.autograd.grad(expected, parameters), **CLOSE)


def test_a_batch_may_be_overwritten_or_come_from_inference_mode():
    loss = fastrbm.ContrastiveLoss(sparse_rbm(), fastrbm.Gibbs())
    with torch.inference_mode():
        frozen = sparse_rows(20, 70)
    assert is_fused(loss(frozen))
    value = loss(batch := sparse_rows(20, 70))
    expected = torch.autograd.grad(*exact(loss))
    batch.fill_(1)
    for _ in range(2):
        found = torch.autograd.grad(value, [*loss.parameters()], retain_graph=True)
        assert_close(found, expected, **CLOSE)


def test_an_energy_that_is_replaced_on_one_model_is_used():
    model = sparse_rbm()
    model.free_energy = lambda visible: 0 * fastrbm.RBM.free_energy(model, visible)
    assert fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())(sparse_rows(20, 70)) == 0


def test_a_checkpointed_loss_may_be_profiled_backwards():
    loss, batch = fastrbm.ContrastiveLoss(sparse_rbm(), fastrbm.Gibbs(), False), sparse_rows(20, 70)
    value = checkpoint(loss, batch, use_reentrant=False)
    expected = torch.autograd.grad(*exact(loss))
    with torch.profiler.profile():
        assert_close(torch.autograd.grad(value, [*loss.parameters()]), expected, **CLOSE)


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("rows", [lambda: sparse_rows(9, 70), lambda: torch.rand(9, 70)])
def test_a_plain_step_goes_around_the_sampler_and_draws_the_same(monkeypatch, rows, persistent):
    model, batch = sparse_rbm(), rows()
    losses = [fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(2), persistent) for _ in range(2)]

    def outcome(loss):
        torch.manual_seed(0)
        value = loss(batch)
        grads = torch.autograd.grad(value, [*model.parameters()])
        return value, grads, loss.chains, vars(loss.phases), vars(loss.info), torch.rand(())

    with torch.inference_mode():
        losses[0](batch)
    for loss in losses:
        loss.chains = None
        outcome(loss)
    with torch.profiler.profile():
        expected = outcome(losses[0])
    monkeypatch.setattr(fastrbm.Gibbs, "step", None)
    assert_close(outcome(losses[1]), expected, **CLOSE)


@pytest.mark.parametrize(("value", "text"), [(2.0, "need values in"), (math.nan, "must be finite")])
def test_a_bad_batch_is_named_and_the_chains_stay(value, text):
    loss, batch = fastrbm.ContrastiveLoss(sparse_rbm(), fastrbm.Gibbs()), sparse_rows(9, 70)
    loss(batch)
    chains, batch[-1, -1] = loss.chains, value
    with pytest.raises(ValueError, match=text):
        loss(batch)
    with pytest.raises(ValueError, match="batch has no rows"):
        loss(batch[:0])
    assert loss.chains is chains
