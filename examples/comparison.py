"""What the examples from Liu, Xie and Wang (2019) share: the models, baselines and the report."""

import argparse
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import fastrbm

MODELS = ("GRBM", "pIAF-GRBM", "ssRBM", "pIAF-ssRBM")


def parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options of every such example."""
    result = argparse.ArgumentParser(description=description)
    add = result.add_argument
    add("--setting", choices=("quick", "paper"), default="quick", help="the sizes and the budget")
    add("--seeds", type=int, nargs="+", help="by default 0, or for the paper's setting 0 to 4")
    add("--models", nargs="+", choices=MODELS, default=MODELS)
    add("--epochs", type=int, help="in place of the setting's")
    add("--activation", choices=("relu", "tanh"), help="the flows', in place of the setting's")
    add("--validate", action="store_true", help="score part of the training set, not the test set")
    add("--out", type=Path, default=Path("out"), help="the folder for figures and scores")
    return result


def seeds(options: argparse.Namespace) -> Sequence[int]:
    return options.seeds or range(5 if options.setting == "paper" else 1)


def build(
    name: str, n_visible: int, n_hidden: int, hidden: Sequence[int], activation: str | None
) -> fastrbm.GaussianRBM | fastrbm.SpikeSlabRBM | fastrbm.PIAF:
    kind = fastrbm.SpikeSlabRBM if name.endswith("ssRBM") else fastrbm.GaussianRBM
    base = kind(n_visible, n_hidden)
    if name.startswith("pIAF"):
        return fastrbm.PIAF(base, hidden=hidden, activation=activation or "relu")
    return base


def gaussian_log_density(train: Tensor, test: Tensor, *, diagonal: bool) -> float:
    """Return the mean nats per test row under the Gaussian that fits the training rows best."""
    mean = train.double().mean(0)
    centred = train.double() - mean
    covariance = centred.T @ centred / len(train)
    factor = torch.linalg.cholesky(covariance.diag().diag() if diagonal else covariance)
    whitened = torch.linalg.solve_triangular(factor, (test.double() - mean).T, upper=False)
    constant = factor.diag().log().sum() + 0.5 * len(mean) * math.log(2 * math.pi)
    return (-0.5 * whitened.square().sum(0).mean() - constant).item()


class Report:
    """Scores by row, column and seed. Each run is printed and saved as it ends."""

    def __init__(self, path: Path) -> None:
        self.path, self.rows = path, dict[str, dict[str, list[float]]]()
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, row: str, scores: dict[str, float], *, seed: int | None = None) -> None:
        for column, value in scores.items():
            self.rows.setdefault(row, {}).setdefault(column, []).append(value)
        label = row if seed is None else f"{row}, seed {seed}"
        print(f"{label}: " + ", ".join(f"{k} {v:.5g}" for k, v in scores.items()), flush=True)
        self.path.write_text(json.dumps(self.rows, indent=1))

    def add_gaussians(self, train: Tensor, test: Tensor, column: str, unit: float = 1) -> None:
        for row, diagonal in (("Diagonal Gaussian", True), ("Full-covariance Gaussian", False)):
            if not diagonal and len(train) <= train.shape[1]:
                print(f"{row}: singular, as {len(train)} rows do not outnumber the columns")
                continue
            self.add(row, {column: gaussian_log_density(train, test, diagonal=diagonal) / unit})

    def summary(self, row: str, column: str) -> tuple[float, float]:
        """Return the mean and the standard deviation over the seeds."""
        values = self.rows[row][column]
        finite = len(values) > 1 and all(map(math.isfinite, values))
        return statistics.fmean(values), statistics.stdev(values) if finite else 0.0

    def __str__(self) -> str:
        columns = list(dict.fromkeys(name for row in self.rows.values() for name in row))
        lines = [["", *columns], ["---"] * (len(columns) + 1)]
        for row, scores in self.rows.items():
            lines.append([row])
            for column in columns:
                mean, spread = self.summary(row, column) if column in scores else (None, 0)
                cell = "" if mean is None else f"{mean:.4g}"
                lines[-1].append(f"{cell} ± {spread:.2g}" if spread else cell)
        table = "\n".join("| " + " | ".join(line) + " |" for line in lines)
        return f"\nMean ± standard deviation over the seeds:\n\n{table}"
