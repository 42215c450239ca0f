"""Writes a new format version's files: ``PYTHONPATH=tests python tests/stored/write.py``.

Later releases must go on opening them, so they are never written again.
"""

from pathlib import Path

import torch
from every_model import KINDS, build, data_for

import fastrbm
from fastrbm.storage.files import FORMAT_VERSION

CHECKPOINTS = {
    "binary": {"sampler": fastrbm.ParallelTempering(3), "n_chains": 4},
    "deep-gaussian": {"n_chains": 4, "gradient": "enhanced", "adaptive_rate": True},
    "flow-gaussian": {"n_chains": 4},
    "rnn-slab": {},
}


def train(kind, path, **options):
    rows = (torch.arange(72.0).square() % 7 < 2).float()
    data = rows.view(8, 3, 3) if "rnn" in kind else rows.view(24, 3)
    options |= {"epochs": 3, "batch_size": 12, "validation": data, "patience": 3, "progress": False}
    model = build(kind)
    return model, fastrbm.fit(model, data, checkpoint=path, **CHECKPOINTS[kind], **options)


if __name__ == "__main__":
    torch.manual_seed(0)
    folder = Path(__file__).with_name(f"v{FORMAT_VERSION}")
    folder.mkdir()
    for kind in [*KINDS, "made"]:
        model = fastrbm.MADE(3, [4], order=[2, 0, 1]) if kind == "made" else build(kind)
        for parameter in model.parameters():
            parameter.detach().add_(0.3 * torch.randn_like(parameter))
        x = data_for(kind, 2)
        x = x[1][None] if "rnn" in kind else x
        results = {"x": x, "forward": model(x)}
        results |= {} if kind == "made" else {"free_energy": model.free_energy(x)}
        metadata = {name: value.tolist() for name, value in results.items()}
        fastrbm.save(model, folder / f"{kind}.safetensors", metadata=metadata)
    for kind in CHECKPOINTS:
        train(kind, folder / f"{kind}.checkpoint", callbacks=[lambda model, history: True])
