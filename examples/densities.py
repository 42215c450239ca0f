"""Score the defaults of `fit` on the binary density benchmarks and on piano rolls."""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import fastrbm

# The best published scores of an RBM, and of other models. docs/densities.md has the sources.
BINARY = {
    "adult": "RBM -14.90; MADE -13.12",
    "dna": "RBM -90.12; MADE -79.66",
    "mushrooms": "RBM -13.17; MADE -9.68",
    "nips": "RBM -270.70; NADE -273.08",
    "nltcs": "ID-SPN -6.02",
    "plants": "ID-SPN -12.54",
    "baudio": "ID-SPN -39.79",
}
MUSIC = {"jsb": "RNN-NADE -5.56", "nottingham": "RNN-NADE -2.31"}

# A GRU is slow on long sequences, so the training pieces have at most this many frames.
PIECE = 64


def independent(train: Tensor, test: Tensor) -> float:
    chances = (train.sum(0) + 1) / (len(train) + 2)
    return torch.distributions.Bernoulli(chances).log_prob(test).sum(1).mean().item()


def benchmark(name: str, options: argparse.Namespace) -> list[str]:
    """Return the cells of a row of the table."""
    torch.manual_seed(options.seed)
    arrays = np.load(options.data / ("music" if name in MUSIC else "binary") / f"{name}.npz")
    rows, test_rows = (torch.from_numpy(arrays[part]).float() for part in ("train", "test"))
    if name in MUSIC:
        model = fastrbm.Recurrent(fastrbm.RBM(rows.shape[1], 150), hidden_size=100)
        train = [x for song in rows.split([*arrays["train_lengths"]]) for x in song.split(PIECE)]
        test = [*test_rows.split([*arrays["test_lengths"]])]
    else:
        model, train, test = fastrbm.RBM(rows.shape[1], 200), rows, test_rows

    began = time.perf_counter()
    history = fastrbm.fit(model, train)
    seconds = time.perf_counter() - began

    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=fastrbm.AISWarning):
        if name in MUSIC:
            estimate = model.ais(test, n_steps=options.frame_steps, n_chains=4)
        else:
            estimate = fastrbm.ais(model, n_steps=options.ais_steps, n_chains=256, data=train)
        scores = [
            model.log_prob(test, log_z=log_z).double().sum().item() / len(test_rows)
            for log_z in (estimate.log_z, estimate.reverse_log_z)
        ]
    return [
        name,
        f"{independent(rows, test_rows):.2f}",
        f"{scores[0]:.2f}{'?' * bool(estimate.doubts)}",
        f"{scores[1]:.2f}",
        (BINARY | MUSIC)[name],
        str(len(history.loss)),
        f"{history.weight_decay:.2g}",
        f"{seconds:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds binary/ and music/")
    parser.add_argument("--sets", nargs="+", choices=[*BINARY, *MUSIC], default=[*BINARY, *MUSIC])
    parser.add_argument("--ais-steps", type=int, default=20_000)
    parser.add_argument("--frame-steps", type=int, default=1000, help="of each frame's AIS")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Set | Independent | Forward | Reverse | Published | Epochs | Weight decay | Seconds |")
    print("|---" * 8 + "|")
    for name in options.sets:
        row = f"| {' | '.join(benchmark(name, options))} |"
        print(row.replace(" -", " \N{MINUS SIGN}"), flush=True)


if __name__ == "__main__":
    main()
