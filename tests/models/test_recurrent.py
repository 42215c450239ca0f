import copy
import math

import pytest
import torch
from oracle import Z_LIMIT, assert_identical, z_score
from torch.testing import assert_close
from wrappers import BASES, fresh, rows_for, scrambled

import fastrbm

KINDS = [f"rnn-{base}" for base in BASES]


def results(model, *x):
    log_z = model.exact_log_z(*x)
    return [
        model(*x),
        model.free_energy(*x),
        model.reconstruct(*x),
        model.log_prob(*x, log_z=log_z),
        log_z,
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_a_frame_is_scored_by_the_base_with_its_own_biases(kind):
    model, x = scrambled(kind, dtype=torch.float64), rows_for(kind, 1, 3, 3).double()
    outputs = model.rnn((x - model.location) / model.scale)[0][0]
    for t, state in enumerate([torch.zeros_like(outputs[0]), *outputs[:-1]]):
        base, shift = copy.deepcopy(model.base), model.shift_scale * model.readout(state)
        machine = getattr(base, "base", base)
        with torch.no_grad():
            machine.hidden_bias += shift[:2]
            if "slab" not in kind:
                machine.visible_bias += shift[2:]
            if "gaussian" in kind:
                machine.hidden_bias -= shift[2:] / machine.log_variance.exp() @ machine.weight
        frame, log_z = x[0, t], fastrbm.exact_log_z(base)
        expected = base(frame), base.free_energy(frame), base.reconstruct(frame)
        expected = [*expected, base.log_prob(frame, log_z=log_z), frame.new_tensor(log_z)]
        assert_close([result[0, t] for result in results(model, x)], expected)


@pytest.mark.parametrize("kind", KINDS)
def test_no_result_depends_on_a_later_frame_and_log_z_not_on_its_own(kind):
    model, x = scrambled(kind), rows_for(kind, 2, 5, 3)
    changed = x.clone()
    changed[:, 2] = 1 - x[:, 2]
    before, after = results(model, x), results(model, changed)
    for old, new in zip(before, after, strict=True):
        assert_identical(old[:, :2], new[:, :2])
        assert (old[:, 3] != new[:, 3]).any()
    assert_identical(before[-1][:, 2], after[-1][:, 2])


@pytest.mark.parametrize("kind", KINDS)
def test_padding_changes_nothing(kind):
    model, lengths = scrambled(kind), [4, 0, 1, 3]
    parts = [rows_for(kind, n, 3) for n in lengths]
    padded = torch.full((4, 6, 3), math.nan)
    for row, part in zip(padded, parts, strict=True):
        row[: len(part)] = part
    together = results(model, padded, lengths)
    assert_close([x[:, :4] for x in together], results(model, parts))
    for i, part in enumerate(parts):
        assert_close(
            [x[i, : len(part)] for x in together],
            [x[0] for x in results(model, [part])],
            atol=1e-5,
            rtol=1e-5,
        )
        assert not any(x[i, len(part) :].any() for x in together)

    def outcomes(*x):
        torch.manual_seed(1)
        value = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())(*x)
        trained = copy.deepcopy(model)
        fastrbm.fit(trained, x[0], lengths=(*x, None)[1], epochs=1, progress=False)
        return (
            torch.autograd.grad(value, list(model.parameters())),
            trained.state_dict(),
            model.generate(*x, n_frames=2, steps=2),
        )

    assert_close(outcomes(padded, lengths), outcomes(parts))


@pytest.mark.filterwarnings("error::fastrbm.AISWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_ais_finds_each_frames_log_z(kind):
    model, x, lengths = scrambled(kind, spread=0.4), rows_for(kind, 2, 4, 3), [4, 2]
    exact, estimate = model.exact_log_z(x, lengths), model.ais(x, lengths, n_steps=60, n_chains=400)
    assert exact[0].std() > 0.1 and estimate.stderr.max() < 0.02
    assert ((estimate.log_z - exact).abs() <= Z_LIMIT * estimate.stderr).all()
    assert ((estimate.reverse_log_z - exact).abs() <= Z_LIMIT * estimate.reverse_stderr).all()


def test_ais_doubts_a_run_that_is_too_short():
    model = scrambled("rnn-binary", 200, 200, spread=0.3)
    with pytest.warns(fastrbm.AISWarning, match="nats a frame apart"):
        assert model.ais(torch.rand(2, 9, 200).round(), n_steps=1).doubts


@pytest.mark.parametrize("kind", ["rnn-binary", "rnn-gaussian", "rnn-flow-slab"])
@pytest.mark.parametrize("sampler", [fastrbm.Gibbs(30), fastrbm.ParallelTempering(2, steps=20)])
def test_the_loss_gives_the_gru_the_gradient_of_the_likelihood(kind, sampler):
    model, x = scrambled(kind, dtype=torch.float64), rows_for(kind, 1, 3, 3).double()
    direction = torch.randn_like(model.readout.weight)

    def moved(by):
        other = copy.deepcopy(model)
        other.readout.weight.data += by * direction
        return other.log_prob(x, log_z=other.exact_log_z(x)).mean()

    model.float()
    loss = fastrbm.ContrastiveLoss(model, sampler)
    slopes = [
        (torch.autograd.grad(loss(x.expand(1500, 3, 3)), model.readout.weight)[0] * direction).sum()
        for _ in range(2)
    ]
    model.double()
    exact = (moved(-1e-5) - moved(1e-5)) / 2e-5
    assert_close(sum(slopes) / 2, exact.detach(), atol=0.06, rtol=0)


def test_a_generated_frame_conditions_the_next():
    model = scrambled("rnn-binary", 2, spread=1.0)
    every = (torch.arange(16)[:, None] >> torch.arange(4) & 1).view(16, 2, 2).float()
    law = model.log_prob(every, log_z=model.exact_log_z(every)).sum(1).exp().detach()
    assert law.sum().item() == pytest.approx(1)
    drawn = model.sample(20_000, n_frames=2, steps=30)
    hits = (drawn[:, None] == every).flatten(2).all(2)
    assert z_score(hits[:, law > 0.005], law[law > 0.005]).abs().max() < Z_LIMIT


def test_imputation_keeps_the_observed_values_and_zeroes_the_padding():
    model, x = scrambled("rnn-gaussian"), torch.randn(2, 4, 3)
    observed = torch.rand(2, 4, 3) < 0.5
    filled = model.impute(x.masked_fill(~observed, math.nan), observed, [4, 3])
    assert_identical(filled[0][observed[0]], x[0][observed[0]])
    assert filled.isfinite().all() and not filled[1, 3].any()


def test_bad_calls_are_explained():
    model, x = fresh("rnn-gaussian"), torch.zeros(2, 4, 3)
    bad = x.clone()
    bad[1, 2, 0] = math.inf
    for call, message in [
        (lambda: model(x[0]), r"pass x\[None\]"),
        (lambda: model(x, [4, 5]), "entry 1 is 5"),
        (lambda: model(x, [4]), "each of the 2 sequences"),
        (lambda: model(x, [1.0, 2.0]), "integers"),
        (lambda: model([x[0], x[1, :2]], [1, 1]), "their own lengths"),
        (lambda: model([x[0], x[0, :, :2]]), r"x\[1\] must have a column"),
        (lambda: model.log_prob(x, log_z=0.0), "each frame has its own"),
        (lambda: model.exact_log_z(x, max_units=1), "max_units"),
        (lambda: fastrbm.exact_log_z(model), "for each frame"),
        (lambda: fastrbm.ais(model), "for each frame"),
        (lambda: fastrbm.fit(model, bad, epochs=1), "sequence 1, frame 2, column 0"),
        (lambda: fastrbm.fit(model, x, lengths=[0, 0], epochs=1), "no rows"),
        (lambda: fastrbm.fit(model, x, epochs=1, persistent=True), "cannot keep persistent"),
        (lambda: fastrbm.fit(model, x, epochs=1, n_chains=5), "one for each frame"),
        (lambda: fastrbm.fit(model.base, x, epochs=1, lengths=[1, 1]), "only to a Recurrent"),
        (lambda: fastrbm.fit(fresh("rnn-binary"), x + 2, epochs=1), r"in \[0, 1\]"),
        (lambda: fastrbm.Recurrent(fastrbm.DBM([3, 2]), hidden_size=2), "not DBM"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_flow_imputes_unequal_sequences_in_inference_mode():
    parts = [torch.randn(n, 3) for n in (2, 1)]
    model, observed = scrambled("rnn-flow-slab"), [x > 0 for x in parts]
    with torch.inference_mode():
        filled = model.impute([x.where(x > 0, math.nan) for x in parts], observed, steps=2)
    assert filled.isfinite().all()
    assert_identical(filled[0][observed[0]], parts[0][observed[0]])


def test_the_base_may_be_parametrised():
    model, x = scrambled("rnn-gaussian"), torch.randn(2, 3, 3)
    before = model(x)
    torch.nn.utils.parametrizations.weight_norm(model.base)
    assert_close(model(x), before)
