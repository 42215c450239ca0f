"""Training on the simulated device: what it asks of the host, and how it fails."""

import pytest
import torch
from on_device import CASES, by_step, parameters, rows_for, train
from oracle import assert_identical
from simulated_device import CUDA, simulated
from stored.runs import build
from torch.utils.data import Dataset

import fastrbm
from fastrbm import _transfers
from fastrbm._backends import recurrence
from fastrbm.training import run, transforms


@pytest.fixture
def gpu():
    with simulated() as device:
        yield device


def waits(steps):
    return [event for events in steps for event in events if event.kind == "wait"]


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: bool(x.any()),
        lambda x: x[x > 0],
        lambda x: x[torch.tensor([0])],
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.ones(2).to(CUDA, non_blocking=True),
        lambda x: torch.linalg.cholesky(x.diag()),
    ],
)
def test_the_device_notices_a_wait(gpu, action):
    x = torch.ones(2, device=CUDA)
    _transfers.send(torch.ones(2), CUDA).add(x).where(x > 0, torch.tensor(1.0))
    assert not gpu.waits()
    action(x)
    assert gpu.waits()


@pytest.mark.parametrize(
    "action",
    [lambda x: x + torch.ones(2), lambda x: x.normal_(generator=torch.Generator())],
)
def test_the_device_refuses_what_lies_on_the_host(gpu, action):
    with pytest.raises(RuntimeError, match=r"both cuda:0 and the CPU|another device"):
        action(torch.ones(2, device=CUDA))


@pytest.mark.parametrize("case", CASES)
def test_a_steady_step_makes_no_wait_and_no_blocking_copy(gpu, monkeypatch, case):
    (kind, options), steps = CASES[case], by_step(gpu, monkeypatch)
    options = options | {"sample_weight": torch.arange(20)} if "weights" in case else options
    train(kind, n=20, graph=False, **options)
    assert len(steps) == 4 and all(any(x.kind == "kernel" for x in step) for step in steps)
    assert waits(steps[1:]) == []


@pytest.mark.parametrize("place", ["cpu", CUDA])
def test_ragged_sequences_make_no_wait_either(gpu, monkeypatch, place):
    steps = by_step(gpu, monkeypatch)
    train("rnn-gaussian", n=20, wrap=lambda x: [y[i % 3 :].to(place) for i, y in enumerate(x)])
    assert waits(steps[1:]) == []


def test_a_planted_read_is_found(gpu, monkeypatch):
    steps = by_step(gpu, monkeypatch)
    monkeypatch.setattr(
        transforms.Penalise, "leave", lambda self, _: [x.max().item() for x in self.weights]
    )
    train("binary", n=20, graph=False)
    assert len(waits(steps[1:])) == 3


def test_the_host_looks_once_in_so_many_steps(gpu, monkeypatch):
    monkeypatch.setattr(run, "_UNREAD_STEPS", 4)
    steps = by_step(gpu, monkeypatch)
    train("binary", graph=False, jump=False)
    assert [len(waits([step])) for step in steps[1:]] == [0, 0, 1, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("kind", ["binary", "scaled-flow-gaussian"])
def test_data_is_kept_on_the_device_if_it_fits_and_else_prefetched(kind, monkeypatch):
    found = []
    for free_bytes, n_copies in ((2**30, 0), (1000, 1)):
        with simulated(free_bytes=free_bytes) as gpu, monkeypatch.context() as patch:
            steps = by_step(gpu, patch)
            found.append(parameters(train(kind, jump=False)[0]))
        for step in steps[4:]:
            assert [x.kind for x in step if x.kind in ("copy", "wait")] == ["copy"] * n_copies
    assert_identical(*found)


def test_prefetching_holds_only_so_many_batches_that_the_device_has_not_reached(gpu, monkeypatch):
    monkeypatch.setattr(_transfers, "_BYTES_AHEAD", 3 * 40)
    for gpu.lag, expected in ((2, 0), (100, 7)):
        prefetch, gpu.events = _transfers.Prefetcher(CUDA), []
        for _ in range(10):
            prefetch(torch.ones(10))
        assert (gpu.count("copy"), gpu.count("wait")) == (10, expected)


@pytest.mark.parametrize("kind", ["binary", "deep-categorical", "flow-slab", "rnn-gaussian"])
def test_a_users_own_step_makes_no_wait(gpu, kind):
    model, batch = build(kind).to(CUDA), rows_for(kind, 8).to(CUDA)
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(), reweight="rnn" not in kind)
    before, gpu.events = parameters(model), []
    for _ in range(3):
        loss.descend(batch, rate=0.1)
    assert gpu.waits() == []
    assert not all(map(torch.equal, before.values(), parameters(model).values()))


@pytest.mark.parametrize("options", [{}, {"visible": "spike-slab", "flow": 4}])
def test_partial_fit_waits_no_more_for_more_steps(gpu, options, monkeypatch):
    # On clusters, a call ends by balancing them, which is no step and is steered by the host.
    monkeypatch.setattr(fastrbm.training.clusters, "is_clustered", lambda *_: False)
    rows, counts = rows_for("gaussian", 128).numpy(), []
    machine = fastrbm.sklearn.RBMTransformer(2, batch_size=64, device="cuda:0", **options)
    for n in (64, 64, 128):
        gpu.events = []
        machine.partial_fit(rows[:n])
        counts.append(gpu.count("wait"))
    assert counts[1:] == [1, 1]


@pytest.mark.parametrize(
    ("kind", "value"),
    [("binary", 2), ("gaussian", torch.nan), ("spin", 0), ("categorical", 4), ("rnn-binary", -1)],
)
def test_a_bad_batch_gives_a_late_error_and_moves_nothing(gpu, kind, value):
    model, batch = build(kind).to(CUDA), rows_for(kind, 8)
    loss, before = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs()), parameters(model)
    batch[-1, -1] = value
    with pytest.raises(ValueError, match="batch must be finite, and hold only values"):
        loss.descend(batch.to(CUDA), rate=0.1)
    # On a GPU, the report may well come after the whole step.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fastrbm._backends.faults, "_take", lambda device: None)
        assert loss(batch.to(CUDA)).isnan()
        loss.descend(batch.to(CUDA), rate=0.1)
    assert_identical(parameters(model), before)


class Spoiling(Dataset):
    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += 1
        return self.rows[index] + 2 * (self.reads == 65)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_dataset_that_goes_bad_after_the_first_pass_is_named_and_not_learned(device):
    options = {"sampler": fastrbm.Gibbs(), "jump": False, "n_chains": 4, "device": device}
    with (
        simulated(kernels=False),
        pytest.raises(RuntimeError, match=r"step 6\..*batch (runs|must)"),
    ):
        train("binary", wrap=Spoiling, **options)


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(
    ("kind", "spoil"), [("binary", 1e4), ("categorical", torch.nan), ("flow-gaussian", torch.inf)]
)
def test_divergence_names_its_step_and_keeps_the_parameters_from_before_it(
    kind, spoil, graph, monkeypatch
):
    """The reference passes NaN on as the kernels do, while the host runs ahead."""
    step, seen, models = run.Run._step, [], []

    def spoiling(self, *arguments):
        seen.append(parameters(self.model))
        rate = step(self, *arguments)
        if self.step == 6:
            self.loss.model.machine.weight.detach()[0, 0] = spoil
        return rate

    monkeypatch.setattr(run.Run, "_step", spoiling)
    options = {"sampler": fastrbm.Gibbs(), "jump": False, "n_chains": 4, "graph": graph}
    with simulated(kernels=False):
        with pytest.raises(RuntimeError, match=r"diverged at step 6\..*learning_rate"):
            train(kind, prepare=models.append, **options)
        assert_identical(parameters(models[0]), seen[5])
        assert len(seen) == 10
        fastrbm.ops.gibbs(
            *(lambda v: (v.random_start(1, None), v.weights, v.layers))(models[0].machine.view())
        )


@pytest.mark.parametrize("case", ["binary", "recipe", "host generator"])
def test_a_run_on_the_device_resumes_bit_for_bit(gpu, case, tmp_path):
    kind, options = CASES[case]
    options = {**options, "epochs": 2, "n": 20}
    expected = parameters(train(kind, **options)[0])
    train(kind, checkpoint=tmp_path / "run", callbacks=[lambda *_: True], **options)
    assert_identical(parameters(train(kind, checkpoint=tmp_path / "run", **options)[0]), expected)


def test_cudnn_is_kept_from_what_it_would_get_wrong(gpu, monkeypatch):
    """Its GRU rounds to TF32, takes any autocast for float16, and has no backward in eval mode."""
    model, seen = build("rnn-gaussian").to(CUDA).eval(), []
    x = rows_for("rnn-gaussian", 4).to(CUDA)
    model.rnn.register_forward_pre_hook(
        lambda rnn, _: seen.append((torch.backends.cudnn.enabled, rnn.training))
    )
    fastrbm.fit(model, x, epochs=1, progress=False)
    assert set(seen) == {(True, True)}
    seen.clear()
    model.log_prob(x, log_z=torch.zeros(4, 3, device=CUDA))
    monkeypatch.setattr(recurrence, "autocasting", lambda device: True)
    fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())(x)
    assert seen == [(False, True)] * 2
    assert torch.backends.cudnn.enabled and not model.rnn.training
