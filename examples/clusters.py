"""Score `fit` on well-separated clusters, and print the two tables of docs/training.md."""

import argparse
import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution, Normal

import fastrbm

TRAINING_ROWS, HELD_OUT_ROWS = 512, 500
FLIPPED = 0.03


@dataclass(frozen=True)
class Clusters:
    """Gaussians of unit variance whose centres have this spread, or without one noisy bits."""

    count: int
    width: int
    spread: int | None = None

    def __str__(self) -> str:
        if self.spread is None:
            return f"{self.count} prototypes of {self.width} bits, {FLIPPED:.0%} flipped"
        return f"{self.count} clusters in {self.width} dimensions, centres {self.spread}"

    def draw(self, seed: int) -> tuple[Tensor, Tensor, float]:
        """Return training rows, held-out rows, and the source's own score on the latter."""
        torch.manual_seed(seed)
        centres, n_rows = torch.randn(self.count, self.width), TRAINING_ROWS + HELD_OUT_ROWS
        law: Distribution
        if self.spread is None:
            law = Bernoulli(torch.where(centres > 0, 1 - FLIPPED, FLIPPED))
        else:
            law = Normal(self.spread * centres, 1.0)
        rows = law.sample((n_rows,))[range(n_rows), torch.randint(self.count, (n_rows,))]
        train, test = rows.split([TRAINING_ROWS, HELD_OUT_ROWS])
        source = law.log_prob(test[:, None]).sum(-1).logsumexp(1).mean() - math.log(self.count)
        return train, test, source.item()

    def independent(self, train: Tensor) -> Distribution:
        if self.spread is None:
            return Bernoulli((train.sum(0) + 1) / (len(train) + 2))
        return Normal(train.mean(0), train.std(0))

    def model(self, *hidden: int) -> Any:
        binary = self.spread is None
        if len(hidden) > 1:
            return (fastrbm.DBM if binary else fastrbm.GaussianDBM)([self.width, *hidden])
        return (fastrbm.RBM if binary else fastrbm.GaussianRBM)(self.width, *hidden)


RECIPE = {"sampler": fastrbm.ParallelTempering(8), "gradient": "enhanced", "adaptive_rate": True}
METHODS = {
    "DBM, pretrained": ((8, 4), {"epochs": 0, "pretrain_epochs": 10}),
    "DBM, default": ((8, 4), {}),
    "DBM, recipe": ((8, 4), RECIPE),
    "RBM, enhanced": ((8,), {"gradient": "enhanced"}),
    "RBM, recipe": ((8,), RECIPE),
}
COMPARED = Clusters(3, 10, 3), Clusters(3, 30, 10), Clusters(6, 20, 4), Clusters(6, 100)
HIDDEN_UNITS = {
    Clusters(3, 30, 10): 8,
    Clusters(10, 50, 5): 20,
    Clusters(6, 40, 8): 128,
    Clusters(6, 40, 30): 12,
    Clusters(12, 100): 16,
}


def compare(data: Clusters, seed: int) -> list[float]:
    train, test, _ = data.draw(seed)
    scores = [data.independent(train).log_prob(test).sum(1).mean().item()]
    for hidden, options in METHODS.values():
        model = data.model(*hidden)
        fastrbm.fit(model, train, progress=False, **{"epochs": 10, **options})
        score = model.elbo if len(hidden) > 1 else model.log_prob
        scores.append(score(test, log_z=fastrbm.exact_log_z(model)).mean().item())
    return scores


def shortfall(data: Clusters, n_hidden: int, epochs: int, seed: int) -> str:
    train, test, source = data.draw(seed)
    model, doubted = data.model(n_hidden), False
    fastrbm.fit(model, train, epochs=epochs, progress=False)
    if n_hidden <= 20:
        log_z = fastrbm.exact_log_z(model)
    else:
        estimate = fastrbm.ais(model, data=train)
        log_z, doubted = estimate.log_z, bool(estimate.doubts)
    return f"{source - model.log_prob(test, log_z=log_z).mean().item():.1f}{'?' * doubted}"


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1001, 1002, 1003])
    seeds = parser.parse_args().seeds

    print_row(["Data", "Independent units", *METHODS])
    for data in COMPARED:
        columns = zip(*(compare(data, seed) for seed in seeds), strict=True)
        print_row(
            [data, *(f"{fmean(column):.1f}".replace("-", "\N{MINUS SIGN}") for column in columns)]
        )
    print()
    print_row(["Data", "Hidden units", "0 epochs", "30 epochs", "120 epochs"])
    for data, n_hidden in HIDDEN_UNITS.items():
        print_row([data, n_hidden, *(shortfall(data, n_hidden, n, seeds[0]) for n in (0, 30, 120))])


if __name__ == "__main__":
    main()
