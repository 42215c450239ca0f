"""Train on human haplotypes by trajectory tempering and by PCD, for the same time, and sample."""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.cluster import KMeans
from torch import Tensor

import fastrbm
from fastrbm import Gibbs, TrajectoryTempering

SWEEPS, CHAINS, CLUSTERS = 5, 128, 3
PLAIN = {"jump": False, "reweight": False}
PCD_RATES = {"centred": (0.00025, 0.0005, 0.001), "whitened": (0.001, 0.002, 0.004)}
RIVALS: dict[str, dict[str, Any]] = {
    f"Plain PCD, {gradient}, at {rate}": {"learning_rate": rate, "gradient": gradient, **PLAIN}
    for gradient, rates in PCD_RATES.items()
    for rate in rates
} | {"PCD with weights and jumps": {}}


def load(path: Path) -> list[Tensor]:
    """Return 70, 15 and 15% of the people. A person's two rows stay together."""
    with np.load(path) as file:
        rows, ids = torch.from_numpy(file["haplotypes"]).float(), file["ids"].astype(str)
    people, owners = np.unique([x.rpartition("_")[0] for x in ids], return_inverse=True)
    places = np.random.default_rng(0).permutation(len(people))[owners] / len(people)
    parts = np.digitize(places, [0.7, 0.85])
    return [rows[parts == i] for i in range(3)]


def train(rows: Tensor, hidden: int, epochs: int, **options: Any) -> tuple[Any, fastrbm.History]:
    model, options = fastrbm.RBM(rows.shape[1], hidden), {"sampler": Gibbs(SWEEPS), **options}
    history = fastrbm.fit(model, rows, epochs=epochs, n_chains=CHAINS, progress=False, **options)
    return model.requires_grad_(False), history


def train_for(seconds: float, rows: Tensor, hidden: int, **options: Any) -> tuple[Any, Any]:
    ends = train(rows, hidden, 6, **options)[1].seconds
    return train(rows, hidden, max(1, round(seconds / np.diff(ends).mean())), **options)


class Clusters:
    """The data's clusters on its first two principal components."""

    def __init__(self, rows: Tensor) -> None:
        self.axes = torch.linalg.svd(rows - rows.mean(0), full_matrices=False).Vh[:2].T
        found = KMeans(CLUSTERS, n_init=10, random_state=0).fit(rows @ self.axes)
        self.centres = torch.from_numpy(found.cluster_centers_).float()

    def shares(self, rows: Tensor) -> str:
        nearest = torch.cdist(rows @ self.axes, self.centres).argmin(1)
        return ", ".join(f"{x:.0%}" for x in nearest.bincount(minlength=CLUSTERS) / len(rows))

    def crossings(self, model: Any, sampler: Any, repeats: int, seconds: float) -> tuple[int, Any]:
        """Count them in ``seconds``, after a burn-in as long, and give each step's first component.

        A chain enters a cluster once it is twice as near its centre as any other, so that
        trembling on a border is no crossing.
        """
        state, path = sampler.init(model, CHAINS), []
        for _ in range(2):
            path, end = path[-1:], time.perf_counter() + seconds
            while time.perf_counter() < end:
                state, _ = sampler.step(model, state, repeats=repeats)
                path.append(sampler.visible(state) @ self.axes)
        points = torch.stack(path)
        distances, nearest = torch.cdist(points, self.centres).sort(-1)
        visits = zip(nearest[..., 0].T, (2 * distances[..., 0] < distances[..., 1]).T, strict=True)
        return sum(int(x[inside].diff().count_nonzero()) for x, inside in visits), points[..., 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds genomes_805snp.npz")
    parser.add_argument("--epochs", type=int, default=80, help="of trajectory tempering")
    parser.add_argument("--gradient", choices=PCD_RATES, default="whitened", help="likewise")
    parser.add_argument("--jump", action="store_true", help="likewise")
    parser.add_argument("--no-pcd", action="store_true", help="leave out the runs of PCD")
    parser.add_argument("--hidden", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=10, help="for each sampler")
    parser.add_argument("--sample-steps", type=int, default=300, help="on the ladder")
    parser.add_argument("--samples", type=int, default=4000, help="by the default sampler")
    parser.add_argument("--ais-steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"))
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    rows, validation, test = load(options.data / "genomes_805snp.npz")
    print(f"{len(rows)} training, {len(validation)} validation and {len(test)} test haplotypes")

    def report(name: str, model: Any, history: fastrbm.History) -> None:
        with warnings.catch_warnings(action="ignore", category=fastrbm.AISWarning):
            found = fastrbm.ais(model, n_steps=options.ais_steps, n_chains=64, data=rows)
        held, forward = (model.log_prob(x, log_z=found.log_z).mean() for x in (validation, test))
        reverse = model.log_prob(test, log_z=found.reverse_log_z).mean()
        print(
            f"{name}: test {forward:.1f} nats (in reverse {reverse:.1f}; validation {held:.1f}) "
            f"after {len(history.loss)} epochs in {history.seconds[-1]:.0f} s"
        )

    settings = {"sampler": TrajectoryTempering(steps=SWEEPS), "gradient": options.gradient}
    model, history = train(rows, options.hidden, options.epochs, jump=options.jump, **settings)
    report("Trajectory tempering", model, history)
    assert history.trajectory is not None
    ladder, seconds = history.trajectory.thinned(), history.seconds[-1]
    for name, log_z in (
        ("running", history.log_z[-1]),
        ("ladder's", ladder.estimate_log_z().log_z),
    ):
        print(f"  by the {name} log Z: {model.log_prob(test, log_z=log_z).mean():.1f}")
    if not options.no_pcd:
        for name, settings in RIVALS.items():
            report(name, *train_for(seconds, rows, options.hidden, **settings))

    print(f"The ladder keeps {len(ladder)} of {len(history.trajectory)} rungs.")
    clusters, tempering = Clusters(rows), TrajectoryTempering(ladder)
    # Gibbs is looked at every 20 sweeps, so that its time goes into sweeps.
    for name, each, repeats in (("Gibbs", Gibbs(), 20), ("the ladder", tempering, 1)):
        n, path = clusters.crossings(model, each, repeats, options.seconds)
        size = fastrbm.effective_sample_size(path)
        print(f"Crossings by {name}: {n} (effective samples of the first component: {size:.0f})")
    samples = model.sample(len(test), steps=options.sample_steps, sampler=tempering)
    print(f"Clusters' shares: {clusters.shares(samples)} (in training {clusters.shares(rows)})")
    print(f"  by the default sampler: {clusters.shares(model.sample(options.samples))}")
    print(fastrbm.sample_quality(samples, test))
    options.out.mkdir(parents=True, exist_ok=True)
    fastrbm.plots.pca_overlay(samples, test, path=options.out / "genomes.png")


if __name__ == "__main__":
    main()
