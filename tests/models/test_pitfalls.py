"""Faults that other libraries have, in the models for which no other file rules them out."""

import copy
import itertools
import math

import numpy as np
import pytest
import scipy.sparse
import torch
from oracle import FALSE_ALARM, Z_LIMIT, assert_identical, z_score
from rbms import tiny
from scipy import stats
from torch.testing import assert_close
from wrappers import BASES, CONTINUOUS, FLOWS, fresh, scrambled

import fastrbm
from fastrbm import ops

DEEP = ["deep-binary", "deep-gaussian"]
RECURRENT = [f"rnn-{kind}" for kind in BASES]
SCALED = ["scaled-binary", "scaled-deep-gaussian", "scaled-flow-slab"]
EVERY = [*BASES, *DEEP, *RECURRENT, *SCALED]
# Between them, test_fit.py, test_deep_training.py and test_fit_wrappers.py train all the others.
UNTRAINED = ["rnn-binary", "rnn-slab", "rnn-flow-gaussian", *SCALED]


def built(kind, width=3, *, random=True):
    if kind.startswith("scaled-"):
        moved = {} if "binary" in kind else {"location": 5.0, "scale": 3.0}
        return fastrbm.Scaled(built(kind.removeprefix("scaled-"), width, random=random), **moved)
    if kind in DEEP:
        name = "DBM" if "binary" in kind else "GaussianDBM"
        return tiny(name, width, spread=0.4) if random else getattr(fastrbm, name)([width, 3, 2])
    return (scrambled if random else fresh)(kind, width, steps=1)


def data_for(kind, n, width=3):
    """Return ``n`` rows, or sequences of two frames."""
    shape = (n, 2, width) if "rnn" in kind else (n, width)
    return torch.rand(shape).round() if "binary" in kind else torch.randn(shape)


def machine(model):
    return machine(model.base) if hasattr(model, "base") else model


def exact_log_z(model, data):
    return model.exact_log_z(data) if hasattr(model, "rnn") else fastrbm.exact_log_z(model)


@torch.no_grad()
def scores(model, data):
    method = model.elbo if hasattr(machine(model), "weights") else model.log_prob
    return method(data, log_z=exact_log_z(model, data))


def drawn(model, n, steps):
    """Return samples, or the first frames of new sequences."""
    if hasattr(model, "rnn"):
        return model.sample(n, n_frames=1, steps=steps)[:, 0]
    return model.sample(n, steps=steps)


def fit(model, data, **options):
    cheap = {"epochs": 1, "sampler": fastrbm.Gibbs(), "persistent": False, "progress": False}
    if hasattr(machine(model), "weights"):
        cheap["pretrain_epochs"] = 0
    fastrbm.fit(model, data, **(cheap | options))
    return model


class Watched:
    """A Gibbs sampler that records how many chains it starts, and where they end."""

    def __init__(self):
        self.gibbs, self.sizes = fastrbm.Gibbs(), []
        self.visible, self.joint = self.gibbs.visible, self.gibbs.joint

    def init(self, model, n_chains, **options):
        self.sizes.append(n_chains)
        return self.gibbs.init(model, n_chains, **options)

    def step(self, model, state, **options):
        self.last, info = self.gibbs.step(model, state, **options)
        return self.last, info


@pytest.mark.parametrize(
    "kind", ["slab", "deep-binary", "flow-gaussian", "rnn-binary", *SCALED[:1]]
)
def test_no_batch_is_left_with_the_one_odd_row(kind):
    fit(built(kind, random=False), data_for(kind, 301), batch_size=100, sampler=(seen := Watched()))
    frames = 2 if "rnn" in kind else 1
    assert sorted(seen.sizes[:4]) == [frames * size for size in (75, 75, 75, 76)]


@pytest.mark.parametrize("kind", [*BASES, *DEEP])
def test_ten_chains_weigh_as_much_as_a_batch_of_any_size(kind):
    model, batch, gradients = built(kind).double(), data_for(kind, 10), []
    for rows in (batch, batch.repeat(10, 1)):
        torch.manual_seed(1)
        loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(), n_chains=10, reweight=False)
        gradients.append(torch.autograd.grad(loss(rows), [*model.parameters()]))
    assert_close(*gradients)


@pytest.mark.parametrize("kind", [*CONTINUOUS, *DEEP, *RECURRENT])
def test_the_negative_phase_is_the_mean_over_the_final_visibles(kind):
    # The first frame of a sequence has the base's own biases.
    model, batch = built(kind), data_for(kind, 7)
    batch = batch[:, :1] if "rnn" in kind else batch
    fastrbm.ContrastiveLoss(model, seen := Watched())(batch).backward()
    inner, base = machine(model), model.base if "rnn" in kind else model
    if kind in DEEP:
        visible = seen.last[0] if "binary" in kind else seen.last[0] / model.log_variance.exp()
        field = visible @ model.weights[0] + seen.last[2] @ model.weights[1].T + model.biases[1]
        means, scale = model.mean_field(batch), model.layers()[0].scale
        below = (batch if scale is None else batch * scale) @ model.weights[0]
        positive = (below + means[2] @ model.weights[1].T + model.biases[1]).sigmoid()
        assert_close(model.biases[1].grad, field.sigmoid().mean(0) - positive.mean(0))
    else:
        contrast = base.free_energy(batch).mean() - inner.free_energy(seen.last[0]).mean()
        assert_close(inner.hidden_bias.grad, *torch.autograd.grad(contrast, inner.hidden_bias))


@pytest.mark.parametrize("kind", [kind for kind in EVERY if "binary" in kind])
@pytest.mark.parametrize("white", [16, 255])
def test_pixels_out_of_range_are_refused_with_the_ways_out(kind, white):
    model, data = built(kind), white * data_for(kind, 9)
    for call in (fit, scores):
        with pytest.raises(ValueError, match=rf"from 0 to {white}.*Divide by {white}.*Gaussian"):
            call(model, data)


@pytest.mark.parametrize("kind", EVERY)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_is_named_with_its_place(kind, value):
    model, data = built(kind), data_for(kind, 9)
    data[7, ..., 2], before = value, copy.deepcopy(model.state_dict())
    place = "sequence 7, frame 0" if "rnn" in kind else "row 7"
    for call in (fit, scores):
        with pytest.raises(ValueError, match=f"{place}, column 2 is {value}"):
            call(model, data)
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("kind", UNTRAINED)
def test_divergence_names_the_step_and_leaves_a_usable_model(kind):
    model, data = built(kind, random=False), data_for(kind, 16)
    with pytest.raises(RuntimeError, match="diverged at step"):
        fit(model, data, epochs=10, learning_rate=1e8)
    assert scores(model, data).isfinite().all()


@pytest.mark.parametrize("kind", UNTRAINED)
def test_constant_and_unscaled_columns_leave_everything_finite(kind):
    data = data_for(kind, 32, 4)
    data[..., 0], data[..., 1] = 0, 1
    if "binary" not in kind:
        data = data * torch.tensor([1, 255, 1e5, 1e-2])
    model = built(kind, 4, random=False)
    start = scores(fit(model, data, epochs=0), data).mean()
    fit(model, data, epochs=12, batch_size=32)
    assert all(x.isfinite().all() for x in model.parameters())
    assert -math.inf < start < scores(model, data).mean() < math.inf


@pytest.mark.parametrize("kind", ["gaussian", "deep-gaussian", "rnn-gaussian", "scaled-gaussian"])
def test_given_the_hiddens_a_sample_has_the_variance_and_not_its_square(kind):
    model = built(kind).requires_grad_(False)
    inner, variance = machine(model), torch.tensor([0.25, 1.0, 9.0])
    inner.log_variance.copy_(variance.log())
    (inner.biases[1] if kind in DEEP else inner.hidden_bias).fill_(1000)  # Every unit is on.
    samples = drawn(model, 20_000, steps=2)
    squares, variance = (samples - samples.mean(0)) ** 2, variance * (9 if "scaled" in kind else 1)
    assert (
        z_score(squares, variance).abs().max()
        < Z_LIMIT
        < z_score(squares, 1.1 * variance).abs().min()
    )


@pytest.mark.parametrize("kind", EVERY[2:])
def test_a_row_has_the_same_features_and_score_alone(kind):
    model, data = built(kind).double(), data_for(kind, 9)
    assert_close(model(data[4:5]), model(data)[4:5])
    assert_close(scores(model, data[4:5]), scores(model, data)[4:5])


@pytest.mark.parametrize("kind", ["rnn-binary", "scaled-binary"])
def test_binary_scores_are_nats_per_row_of_the_law_that_is_sampled(kind):
    model, shape = built(kind), (2, 3) if "rnn" in kind else (3,)
    states = torch.tensor([*itertools.product([0.0, 1.0], repeat=math.prod(shape))])
    law = scores(model, states.view(-1, *shape)).view(len(states), -1).sum(1).double().exp()
    assert law.sum().item() == pytest.approx(1, abs=1e-5)
    samples = model.sample(20_000, steps=20, **({"n_frames": 2} if "rnn" in kind else {}))
    counts = (samples.flatten(1)[:, None] == states).all(2).sum(0)
    wrong = law**1.4
    right, wrong = (stats.chisquare(counts, 20_000 * x / x.sum()).pvalue for x in (law, wrong))
    assert right > FALSE_ALARM > wrong


@pytest.mark.parametrize("kind", ["scaled-gaussian", "scaled-flow-slab"])
def test_scaled_scores_are_nats_per_row_of_the_density_that_is_sampled(kind):
    model, grid = built(kind, 1), torch.linspace(-60, 70, 13_001, dtype=torch.float64)
    below = (0.01 * scores(model, grid[:, None]).double().exp()).cumsum(0)
    assert below[-1].item() == pytest.approx(1, abs=1e-4)
    samples = model.sample(10_000, steps=30)[:, 0]
    right, wrong = (
        stats.kstest(x, lambda x: np.interp(x, grid + 0.005, below)).pvalue
        for x in (samples, 1.1 * samples)
    )
    assert right > FALSE_ALARM > wrong


@pytest.mark.parametrize("kind", [*FLOWS, *SCALED])
def test_a_wrapper_tempers_its_machine_and_not_its_own_free_energy(kind):
    def samples(model):
        generator = torch.Generator().manual_seed(1)
        return model.sample(20, steps=6, sampler=fastrbm.ParallelTempering(3), generator=generator)

    model = built(kind)
    assert_identical(samples(model), model.decode(samples(model.base)))


@pytest.mark.filterwarnings("ignore::fastrbm.AISWarning")
@pytest.mark.parametrize("kind", [*FLOWS, *DEEP, *RECURRENT, *SCALED])
def test_three_temperatures_and_many_chains_give_the_exact_log_z(kind):
    model, options = built(kind), {"n_steps": 2, "n_chains": 20_000, "reverse": False}
    data = data_for(kind, 1)
    estimate = model.ais(data, **options) if "rnn" in kind else fastrbm.ais(model, **options)
    error, limit = estimate.log_z - exact_log_z(model, data), Z_LIMIT * estimate.stderr
    assert (
        np.all(np.abs(np.asarray(error)) < np.asarray(limit)) and np.max(np.asarray(limit)) < 0.05
    )


def test_scaling_hides_no_infinite_z():
    base = fastrbm.SpikeSlabRBM(1, 1, modulated=False, constrained=False)
    base.weight.detach().fill_(1.01)
    model, rows = fastrbm.Scaled(base, scale=0.01), torch.zeros(4, 1)
    for call in (fastrbm.exact_log_z, fastrbm.ais, lambda x: x.log_prob(rows, log_z=0.0)):
        with pytest.raises(ValueError, match="Z may be infinite"):
            call(model)


@pytest.mark.parametrize("kind", [*CONTINUOUS[:3], *DEEP])
def test_every_pair_of_300_rungs_swaps(kind):
    model, sampler = built(kind), fastrbm.ParallelTempering(300, adapt=False)
    _, info = sampler.step(model, sampler.init(model, 4), repeats=20)
    assert info.swap_rates.shape == (299,) and info.swap_rates.min() > 0.7


def test_rows_that_lie_over_2_to_the_31_elements_apart_are_read_where_they_are(backend, tmp_path):
    # The file is sparse, so only the three pages that are written exist.
    space = np.memmap(tmp_path / "far", np.float32, "w+", shape=2**31 + 64)
    (tmp_path / "far").unlink()
    far = torch.from_numpy(space).as_strided((3, 4), (2**30 + 8, 1))
    far.copy_(near := torch.eye(4)[:3])
    model, slab, key = tiny("RBM"), scrambled("slab", 4), torch.tensor([1, 2])
    for call in (
        model.free_energy,
        lambda x: ops.gibbs([x, None], [model.weight], model.layers(), key=key),
        lambda x: ops.spike_slab_free_energy(x, slab.weight, slab.units()),
        lambda x: ops.gated_affine(x, x, x),
    ):
        assert_close(call(far), call(near))


FORMS = {
    "float64": torch.Tensor.double,
    "bool": torch.Tensor.bool,
    "uint8": lambda x: x.byte().numpy(),
    "sparse": lambda x: x.to_sparse() if x.ndim == 3 else scipy.sparse.csr_matrix(x.numpy()),
}


@pytest.mark.parametrize("kind", EVERY[1:])
def test_any_form_of_the_data_trains_the_same_model_with_progress_or_without(kind):
    start, data = built(kind, random=False), (data_for(kind, 12) > 0.5).float()

    def trained(rows, progress):
        options = {"generator": torch.Generator().manual_seed(1), "progress": progress}
        return fit(copy.deepcopy(start), rows, **options).state_dict()

    expected = trained(data, False)
    for form, progress in zip(FORMS.values(), itertools.cycle([True, False])):
        assert_identical(trained(form(data), progress), expected)


@pytest.mark.parametrize("kind", EVERY)
def test_building_leaves_torchs_settings_alone(kind):
    def settings():
        return (
            (torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()),
            (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
            (torch.get_float32_matmul_precision(), torch.initial_seed()),
        )

    before = settings()
    assert {x.dtype for x in built(kind, random=False).parameters()} == {torch.float32}
    assert settings() == before


@pytest.mark.parametrize("name", ["RBM", "GaussianRBM", "SpikeSlabRBM", "DBM", "GaussianDBM"])
def test_a_device_that_is_not_there_is_an_error(name):
    sizes = [[3, 2, 2]] if "DBM" in name else [3, 2]
    with pytest.raises((AssertionError, RuntimeError), match=r"(?i)cuda|nvidia"):
        getattr(fastrbm, name)(*sizes, device="cuda:99")
