"""Weights that the user has masked."""

import copy

import pytest
import torch
from layered_kinds import build, data_for
from oracle import assert_identical
from torch import nn
from torch.nn.utils import parametrize, prune

import fastrbm
from fastrbm.training import trials


def masked(model, hook="register_hook", *, zero=True):
    """Mask each matrix of the machine, and return them with their masks and first values."""
    found = []
    for name, x in model.machine.named_parameters():
        if "weight" in name:
            mask = torch.arange(x.numel()).view_as(x) % 5 > 1
            x.detach().mul_(mask if zero else 1)
            if hook == "register_hook":
                x.register_hook(lambda grad, mask=mask: grad * mask)
            else:
                x.register_post_accumulate_grad_hook(
                    lambda x, m=mask: setattr(x, "grad", x.grad * m)
                )
            found.append((x, mask, x.detach().clone()))
    return found


def assert_held(found):
    for weight, mask, start in found:
        assert torch.equal(weight[~mask], start[~mask]) and (weight != start)[mask].all()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((x, {}) for x in ("binary", "gaussian", "spin", "categorical", "slab")),
        *((x, {}) for x in ("flow-gaussian", "rnn-binary", "rnn-gaussian")),
        *((x, {}) for x in ("deep-binary", "deep-gaussian")),
        ("binary", {"gradient": "whitened", "weight_decay": 0.1}),
        ("categorical", {"gradient": "whitened"}),
        ("gaussian", {"gradient": "enhanced", "adaptive_rate": True}),
    ],
)
def test_fit_keeps_masked_weights_at_zero(kind, options):
    found = masked(model := build(kind))
    fastrbm.fit(model, data_for(kind, 64), epochs=2, progress=False, **options)
    assert_held(found)


@pytest.mark.parametrize("hook", ["register_hook", "register_post_accumulate_grad_hook"])
def test_the_enhanced_gradient_keeps_masked_weights_at_any_value(hook):
    found = masked(model := build("deep-categorical"), hook, zero=False)
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())
    adam = torch.optim.Adam(model.parameters(), 0.05)
    enhanced = fastrbm.EnhancedGradient(model, adam, weight_decay=0.1)
    for batch in data_for("deep-categorical", 64).split(16):
        loss(batch).backward()
        enhanced.step(loss.phases)
    assert_held(found)


class Mask(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, weight):
        return weight * self.mask


def test_fit_keeps_the_mask_of_a_parametrisation():
    model, mask = fastrbm.GaussianRBM(3, 3), torch.eye(3)
    parametrize.register_parametrization(model, "weight", Mask(mask))
    start = model.weight.detach().clone()
    fastrbm.fit(model, data_for("gaussian", 64), epochs=2, progress=False)
    assert_held([(model.weight, mask > 0, start)])


@pytest.mark.parametrize("kind", ["binary", "categorical", "gaussian"])
def test_a_masked_model_learns_as_its_two_halves_do_apart(kind):
    def new(n_visible, n_hidden):
        if kind == "categorical":
            return fastrbm.CategoricalRBM(n_visible, n_hidden, n_categories=2)
        return (fastrbm.RBM if kind == "binary" else fastrbm.GaussianRBM)(n_visible, n_hidden)

    def score(model, rows):
        fastrbm.fit(model, rows, epochs=15, batch_size=32, n_chains=64, progress=False)
        return model.log_prob(rows, log_z=fastrbm.exact_log_z(model)).mean().item()

    rows = (torch.rand(256, 2) < 0.3).repeat_interleave(4, 1) ^ (torch.rand(256, 8) < 0.05)
    rows = rows + 0.3 * torch.randn(256, 8) if kind == "gaussian" else rows.long()
    model = new(8, 4)
    mask = torch.block_diag(*torch.ones(2, len(model.weight) // 2, 2))
    model.weight.detach().mul_(mask)
    model.weight.register_hook(lambda grad: grad * mask)
    apart = sum(score(new(4, 2), half) for half in rows.split(4, 1))
    assert score(model, rows) > apart - 0.15 and not model.weight[mask == 0].any()


@pytest.mark.parametrize("by", ["hook", "parametrisation", "pruning"])
@pytest.mark.parametrize("deep", [False, True])
def test_a_mask_lasts_through_the_choice_of_epochs(deep, by, monkeypatch):
    monkeypatch.setattr(trials, "_USUAL_WORK", 300)
    monkeypatch.setattr(trials, "_LEAST_WORK", 300)
    model = fastrbm.DBM([8, 4, 2]) if deep else fastrbm.RBM(8, 4)
    owner, name = (model.weights, "0") if deep else (model, "weight")
    mask = torch.block_diag(*torch.ones(2, 4, 2))
    if by == "hook":
        getattr(owner, name).detach().mul_(mask)
        getattr(owner, name).register_hook(lambda grad: grad * mask)
    elif by == "pruning":
        prune.custom_from_mask(owner, name, mask)
    else:
        parametrize.register_parametrization(owner, name, Mask(mask))
    rows = (torch.rand(256, 2) < 0.3).repeat_interleave(4, 1) ^ (torch.rand(256, 8) < 0.05)
    history = fastrbm.fit(model, rows, progress=False)
    assert not getattr(owner, name)[mask == 0].any()
    assert history.held_out > history.independent + 0.5


@pytest.mark.parametrize("epochs", [2, None])
def test_a_pruned_bias_is_refused_before_anything_changes(epochs):
    model = build("gaussian")
    prune.l1_unstructured(model, "weight", 0.5)
    prune.l1_unstructured(model, "hidden_bias", 1)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"prune\.remove"):
        fastrbm.fit(model, data_for("gaussian", 64), epochs=epochs)
    with pytest.raises(ValueError, match=r"prune\.remove"):
        fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("kind", ["binary", "gaussian"])
def test_a_pruned_model_trains_as_a_hooked_one_and_stays_pruned(kind, tmp_path):
    rows, hooked = data_for(kind, 64), build(kind)
    pruned = copy.deepcopy(hooked)
    ((_, mask, _),) = masked(hooked)
    prune.custom_from_mask(pruned, "weight", mask)
    for model, path in ((hooked, None), (pruned, tmp_path / "run")):
        torch.manual_seed(0)
        fastrbm.fit(model, rows, epochs=2, checkpoint=path, progress=False)
    assert prune.is_pruned(pruned) and torch.equal(pruned.weight, hooked.weight)
    assert torch.equal(fastrbm.load(tmp_path / "run").weight, hooked.weight)
