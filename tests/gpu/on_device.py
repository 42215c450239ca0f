"""Short runs of `fit` on the simulated device, for every kind of model and way of stepping."""

import every_model
import torch
from simulated_device import CUDA
from stored.runs import OTHERS, build
from torch.utils.data import DataLoader, TensorDataset

import fastrbm
from fastrbm.training.run import Run

KINDS = [*every_model.KINDS, *(kind for kind in OTHERS if kind != "made")]

OPTIONS = {
    "cd": ("binary", {"persistent": False}),
    "deep cd": ("deep-spin", {"persistent": False}),
    "tempering": ("categorical", {"sampler": fastrbm.ParallelTempering(3), "n_chains": 4}),
    "tempered slab": ("slab", {"sampler": fastrbm.ParallelTempering(3), "jump": False}),
    "recipe": (
        "deep-gaussian",
        {
            "sampler": fastrbm.ParallelTempering(3, base="cho"),
            "gradient": "enhanced",
            "adaptive_rate": True,
        },
    ),
    "sparse drelu": ("masked-drelu", {"l1": 0.01, "l1_squared": 0.1}),
    "whitened": ("gaussian", {"gradient": "whitened", "weight_decay": 0.1, "jump": False}),
    "weights": ("binary", {"sample_weight": torch.arange(40), "gradient": "plain", "jump": False}),
    "host generator": ("binary", {"generator": "cpu", "jump": False}),
    "device generator": ("binary", {"generator": "cuda", "jump": False}),
    "loader": ("gaussian", {"wrap": lambda x: DataLoader(TensorDataset(x), 4), "jump": False}),
    "grey bytes": ("scaled-binary", {"wrap": lambda x: (x + 1).clamp(max=102).byte().numpy()}),
}
CASES = {kind: (kind, {}) for kind in KINDS} | OPTIONS


def rows_for(kind, n):
    if "rnn" in kind:
        return every_model.rows_for(kind, n, 3, 3)
    if kind in OTHERS or "drelu" in kind:
        return build(kind).sample(n, steps=1)
    return every_model.data_for(kind, n)


def train(kind, *, n=40, wrap=lambda x: x, prepare=lambda model: None, device=CUDA, **options):
    """Return the model and its history. An epoch has 10 steps."""
    torch.manual_seed(0)
    data, model = wrap(rows_for(kind, n)), build(kind).to(device)
    prepare(model)
    if "generator" in options:
        options["generator"] = torch.Generator(options["generator"]).manual_seed(1)
    if "deep" in kind:
        options.setdefault("pretrain_epochs", 0)
    options = {"epochs": 1, "batch_size": 4, "progress": False, **options}
    return model, fastrbm.fit(model, data, **options)


def parameters(model):
    return {name: x.detach().cpu() for name, x in model.named_parameters()}


def by_step(device, monkeypatch):
    """Return a list that gets, for each step, all that the device logs up to the next."""
    steps, step, starts = [], Run._step, []

    def logged(*arguments):
        if starts:
            steps.append(device.events[starts[-1] :])
        starts.append(len(device.events))
        return step(*arguments)

    monkeypatch.setattr(Run, "_step", logged)
    return steps
