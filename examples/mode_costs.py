"""Time the default `sample` and `impute` beside the plain Gibbs sweeps that they improve on."""

import argparse
import copy
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from mnist_files import load_mnist

import fastrbm


def seconds(*calls: Callable[[], object]) -> list[float]:
    """Return each one's best time of three turns."""
    best = [math.inf] * len(calls)
    for _ in range(3):
        for i, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[i] = min(best[i], time.perf_counter() - start)
    return best


def swept(model: fastrbm.RBM, n: int) -> object:
    sampler = fastrbm.Gibbs(1000)
    return sampler.step(model, sampler.init(model, n))


def afresh(model: fastrbm.RBM, n: int) -> object:
    """A copy has to search for its modes again."""
    return copy.deepcopy(model).sample(n)


def row(name: str, model: fastrbm.RBM, rows: torch.Tensor) -> str:
    cells = [name]
    for n in (1, 100, 1000, 4000):
        calls = partial(afresh, model, n), partial(model.sample, n), partial(swept, model, n)
        first, later, plain = seconds(*calls)
        cells.append(f"{first:.2f} s, {first / plain:.1f}x; {later / plain:.1f}x")
    half = torch.arange(model.n_visible) < model.n_visible // 2
    for mean_field in (False, True):
        fill = partial(model.impute, rows, half, mean_field=mean_field)
        error = (fill() - rows).square().sum(1).mean()
        cells.append(f"{1000 * seconds(fill)[0] / len(rows):.2g} ms, {error:.1f}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of mnist.npz and genomes_805snp.npz")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    torch.manual_seed(0)
    genomes = torch.from_numpy(np.load(options.data / "genomes_805snp.npz")["haplotypes"]).float()
    genomes = genomes[torch.randperm(len(genomes))]
    sets = {"MNIST": (*load_mnist(options.data), 500), "genomes": (genomes[100:], genomes, 100)}
    print(
        "| Model | `sample(1)` | 100 | 1,000 | 4,000 | `impute` of half a row: time, squared error "
        "| with `mean_field=True` |\n|---|---|---|---|---|---|---|"
    )
    for name, (train, test, n_hidden) in sets.items():
        model = fastrbm.RBM(train.shape[1], n_hidden)
        fastrbm.fit(model, train, epochs=options.epochs, progress=False)
        print(row(f"{name}, {model.n_visible} x {n_hidden}", model, test[:100].float()), flush=True)


if __name__ == "__main__":
    main()
