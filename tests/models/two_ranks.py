"""What each of two ranks does for test_distributed.py, which judges the results."""

import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import on_device
import torch
from every_model import build, data_for
from rbms import two_clusters
from simulated_device import simulated
from test_frame_jumps import markov_clusters
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import fastrbm
from fastrbm.training import trials
from fastrbm.training.rates import Schedule

SHORT = {"epochs": 2, "batch_size": 7, "progress": False}
RECIPE = {"gradient": "enhanced", "adaptive_rate": True}
RUNS = {
    "binary": {"sample_weight": torch.arange(13), "sampler": fastrbm.ParallelTempering(3)},
    "deep-gaussian": {**RECIPE, "epochs": 1},
    "scaled-flow-gaussian": {},
    "rnn-flow-slab": {},
}


class Recording(Dataset):
    def __init__(self, rows):
        self.rows, self.read = rows, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.read.append(index)
        return self.rows[index]


def seeded(function, *arguments, seed=0):
    torch.manual_seed(seed)
    return function(*arguments)


def short_run(kind, seed, **options):
    data, model = seeded(data_for, kind, 13), seeded(build, kind, seed=seed)
    history = fastrbm.fit(model, data, **{**SHORT, "validation": data, **RUNS[kind], **options})
    return model.state_dict(), [history.loss, history.validation, history.swap_rates]


def long_run(data):
    model = seeded(fastrbm.RBM, 12, 4)
    fastrbm.fit(model, data, epochs=20, batch_size=100, progress=False)
    return model.state_dict()


def sequences():
    """Return sequences in the order of their first clusters, their weights, and the centres."""
    torch.manual_seed(0)
    centres = 3 * torch.randn(3, 30)
    x = markov_clusters(centres, False, 1.0, 120, 4)[0]
    labels, order = torch.cdist(x[:, 0], centres).argmin(1).sort()
    return x[order], torch.tensor([1.0, 1.0, 4.0])[labels], centres


def clustered_run(part, recurrent=True):
    (x, weights, _), model = sequences(), fastrbm.GaussianRBM(30, 6)
    x, weights = x[part], weights[part]
    if recurrent:
        model = fastrbm.Recurrent(model, hidden_size=4)
    else:
        x, weights = x.flatten(0, 1), weights.repeat_interleave(4)
    fastrbm.fit(model, x, sample_weight=weights, epochs=2, progress=False)
    return model.state_dict()


def search(data, **options):
    model = seeded(fastrbm.RBM, 12, 16)
    with mock.patch.multiple(trials, _WORK_PER_ROOT=0, _LEAST_WORK=150):
        history = fastrbm.fit(model, data, progress=False, **options)
    return model.state_dict(), history.held_out, history.independent


def resumed(kind, path):
    original = Schedule.set
    Schedule.set = lambda self, step: 1 / 0 if step == 1 else original(self, step)
    assert "division" in error_of(short_run, kind, 0, checkpoint=path, checkpoint_seconds=0)
    Schedule.set = original
    return short_run(kind, 0, checkpoint=path)


def own_loop(kind, rank):
    """The ranks have one seed and, at first, one batch."""
    model = seeded(build, kind)
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())
    wrapped, optimiser = DistributedDataParallel(loss), torch.optim.SGD(model.parameters(), 0.02)
    for step in range(3):
        batch = seeded(data_for, kind, 32, seed=step * (1 + rank))
        wrapped(batch).backward()
        if step == 0:
            first = loss.phases.model[0]
        if "deep" in kind:
            enhanced = fastrbm.EnhancedGradient(model, optimiser)
            fastrbm.AdaptiveRate(model, enhanced, upper_bound=1).step(loss.phases, batch)
        else:
            optimiser.step()
            optimiser.zero_grad()
    return model.state_dict(), first


def on_a_device(rank, n_rows, fails=False, **options):
    """Each rank has a simulated GPU and a shard. Gloo takes the place of NCCL."""
    all_reduce, messages = torch.distributed.all_reduce, []

    def reduce(x):
        # NCCL needs all ranks to capture a message, or none.
        messages.append(gpu.recording is not None)
        with gpu.bypassed():
            gpu.launch(lambda: all_reduce(x.host), [x.host])

    def spoil(model):
        if fails and rank == 1:
            energy = model.free_energy
            model.free_energy = lambda x: energy(x) * (1 + 0.1 * len(messages))

    with (
        simulated() as gpu,
        mock.patch.multiple(
            torch.distributed, all_reduce=reduce, get_backend_config=lambda: "cpu:gloo,cuda:nccl"
        ),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        model, _ = on_device.train(
            "binary", n=n_rows, prepare=spoil, jump=False, epochs=3, **options
        )
        warned = sum("CUDA graph" in str(x.message) for x in caught)
        return on_device.parameters(model), gpu.count("graph"), messages, warned


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except Exception as error:
        return str(error)


def main(folder, rank):
    results = {kind: short_run(kind, seed=rank) for kind in RUNS}
    results["resumed"] = {kind: resumed(kind, folder / f"{kind}.{rank}") for kind in RUNS}

    rows = seeded(two_clusters, 500)
    ordered = rows[rows[:, 0].argsort(stable=True)]
    results["same data"] = long_run(rows)
    results["own shards"] = long_run(ordered.split([150, 350])[rank])

    part = slice(50, None) if rank else slice(50)  # Rank 0 sees one cluster of three.
    results["clusters"] = [
        clustered_run(slice(None)),
        clustered_run(part),
        clustered_run(part, False),
    ]

    for name in ("dataset", "loader"):
        dataset = Recording(rows[:20])
        data = (
            dataset
            if name == "dataset"
            else DataLoader(dataset, 5, sampler=DistributedSampler(dataset))
        )
        # With jumps, balancing the modes would read the rows once more.
        fastrbm.fit(fastrbm.RBM(12, 2), data, checkpoint=folder / name, jump=False, **SHORT)
        results[name] = dataset.read[20 if name == "dataset" else 10 :]  # After the first pass

    dataset = Recording(rows[:20].roll(rank, 0))  # The moments agree.
    fastrbm.fit(fastrbm.RBM(12, 2), dataset, jump=False, **SHORT)
    results["alike shards"] = len(dataset.read[20:])

    model = fastrbm.RBM(12, 4)
    model.load_state_dict(results["same data"])
    torch.manual_seed(0)
    estimate = fastrbm.ais(model, n_steps=300, n_chains=201, data=rows[rank::2][: 50 + 200 * rank])
    results["ais"] = vars(estimate)
    if rank == 0:
        results["alone"] = short_run("binary", 0, distributed=False)

    shard, path = rows[rank::2][: 100 + 50 * rank], folder / "search"
    results["searches"] = [search(rows), *(search(shard, checkpoint=path) for _ in range(2))]
    results["own loop"] = {
        x: own_loop(x, rank) for x in ("deep-binary", "flow-slab", "rnn-gaussian")
    }
    results["errors"] = [
        error_of(fastrbm.ais, seeded(fastrbm.RBM, 3, 2, seed=rank)),
        error_of(fastrbm.fit, model, rows, epochs=1 + rank),
        error_of(fastrbm.fit, model, rows[:1], epochs=1),
        error_of(fastrbm.fit, model, rows, epochs=1, checkpoint=folder / "absent" / "run"),
        error_of(fastrbm.fit, model, rows, epochs=1, learning_rate=1e8, progress=False),
    ]
    shard = 19 + 3 * rank  # So their batches shrink at different steps.
    results["eager"] = on_a_device(rank, shard, graph=False)
    results["replayed"] = on_a_device(rank, shard)
    results["logged"] = on_a_device(rank, shard, callbacks=[lambda *_: None] * rank)
    results["frozen"] = on_a_device(rank, shard, fails=True)
    stopped = fastrbm.fit(model, rows[:8], **SHORT, callbacks=[lambda *_: rank == 1])
    results["stopped"] = len(stopped.loss)
    torch.save(results, folder / f"rank{rank}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
