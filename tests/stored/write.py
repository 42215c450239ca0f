"""Writes this format version's missing files: ``PYTHONPATH=tests python tests/stored/write.py``.

Later releases must go on opening them, so they are never written again.
"""

from pathlib import Path

import torch
from every_model import KINDS, build, data_for

import fastrbm
from fastrbm.storage.files import FORMAT_VERSION

OTHERS = {
    "made": lambda: fastrbm.MADE(3, [4], order=[2, 0, 1]),
    "spin": lambda: fastrbm.SpinRBM(3, 2),
    "deep-spin": lambda: fastrbm.SpinDBM([3, 3, 2]),
    "categorical": lambda: fastrbm.CategoricalRBM(3, 2, n_categories=4),
    "deep-categorical": lambda: fastrbm.CategoricalDBM([3, 3, 2], n_categories=4),
}
CHECKPOINTS = {
    "binary": {"sampler": fastrbm.ParallelTempering(3), "n_chains": 4},
    "deep-gaussian": {"n_chains": 4, "gradient": "enhanced", "adaptive_rate": True},
    "flow-gaussian": {"n_chains": 4},
    "rnn-slab": {},
    "categorical": {"sampler": fastrbm.TrajectoryTempering(), "n_chains": 16},
}


def train(kind, path, **options):
    rows = (torch.arange(72.0).square() % 7 < 2).float()
    data = rows.view(8, 3, 3) if "rnn" in kind else rows.view(24, 3)
    options |= {"epochs": 3, "batch_size": 12, "validation": data, "patience": 3, "progress": False}
    model = OTHERS[kind]() if kind in OTHERS else build(kind)
    return model, fastrbm.fit(model, data, checkpoint=path, **CHECKPOINTS[kind], **options)


def write_model(kind, path):
    model = OTHERS[kind]() if kind in OTHERS else build(kind)
    for parameter in model.parameters():
        parameter.detach().add_(0.3 * torch.randn_like(parameter))
    x = model.sample(2, steps=1) if kind in OTHERS and kind != "made" else data_for(kind, 2)
    x = x[1][None] if "rnn" in kind else x
    results = {"x": x, "forward": model(x)}
    results |= {} if kind == "made" else {"free_energy": model.free_energy(x)}
    fastrbm.save(model, path, metadata={name: value.tolist() for name, value in results.items()})


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(__file__).with_name(f"v{FORMAT_VERSION}")
    folder.mkdir(exist_ok=True)
    for kind in [*KINDS, *OTHERS]:
        if not (path := folder / f"{kind}.safetensors").exists():
            write_model(kind, path)
    for kind in CHECKPOINTS:
        if not (path := folder / f"{kind}.checkpoint").exists():
            train(kind, path, callbacks=[lambda model, history: True])
    if not (path := folder / "categorical.trajectory").exists():
        fastrbm.save(train("categorical", None)[1].trajectory, path)
