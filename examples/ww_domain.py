"""Learn the WW domain's protein family with a categorical RBM, and write new sequences."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import fastrbm


def load(path: Path) -> tuple[list[Tensor], str]:
    """Return 70, 15 and 15% of the distinct sequences, and the alphabet."""
    with np.load(path) as file:
        rows, alphabet = np.unique(file["sequences"], axis=0), "".join(file["alphabet"].astype(str))
    rows = np.random.default_rng(0).permutation(rows)
    parts = np.split(rows, [len(rows) * 70 // 100, len(rows) * 85 // 100])
    return [torch.from_numpy(x).long() for x in parts], alphabet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds ww_domain_msa.npz")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--hidden", type=int, default=100)
    parser.add_argument("--ais-steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"))
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    (train, validation, test), alphabet = load(options.data / "ww_domain_msa.npz")
    q, weights = len(alphabet), fastrbm.similarity_weights(train)
    print(
        f"{len(train)} training sequences, which count as {weights.sum():.0f}; {len(test)} to test"
    )

    model = fastrbm.CategoricalRBM(train.shape[1], options.hidden, n_categories=q)
    history = fastrbm.fit(
        model,
        train,
        epochs=options.epochs,
        sample_weight=weights,
        sampler=fastrbm.TrajectoryTempering(steps=5),
        jump=False,
        validation=validation,
        patience=10,
    )
    assert history.trajectory is not None
    ladder = history.trajectory.thinned()
    print(f"Training took {history.seconds[-1]:.0f} s; the best epoch was {history.best_epoch}")

    # Relatives of training sequences flatter any model, so those with none are scored too.
    alone = torch.stack([(train == x).sum(1).max() for x in test]) < 0.8 * train.shape[1]
    one_hot = torch.nn.functional.one_hot(train, q).double()
    counts = torch.einsum("n,nsq->sq", weights, one_hot) + 1
    profile = (counts / counts.sum(1, keepdim=True)).log().gather(1, test.T).sum(0)
    log_z = {
        "running": history.log_z[(history.best_epoch or 0) - 1],
        "ladder's": ladder.estimate_log_z().log_z,
        "annealed": fastrbm.ais(model, n_steps=options.ais_steps, data=train).log_z,
    }
    scores = {
        f"RBM, by the {name} log Z": model.log_prob(test, log_z=x) for name, x in log_z.items()
    }
    for name, nats in {"Independent sites": profile, **scores}.items():
        print(f"{name}: {nats.mean():.2f} nats; {nats[alone].mean():.2f} on {alone.sum()} loners")

    samples = model.sample(2000, steps=50, sampler=fastrbm.TrajectoryTempering(ladder))
    quality = fastrbm.sample_quality(samples, train, n_categories=q, data_weight=weights)
    print(quality)
    options.out.mkdir(parents=True, exist_ok=True)
    fastrbm.write_fasta(samples, options.out / "ww_samples.fasta", alphabet=alphabet)
    fastrbm.plots.moments(quality, path=options.out / "ww_moments.png")
    fastrbm.plots.pca_overlay(
        samples, train, n_categories=q, data_weight=weights, path=options.out / "ww_components.png"
    )


if __name__ == "__main__":
    main()
