"""Score dReLU hidden units on lattice proteins, as Tubiana, Cocco and Monasson do (eLife, 2019)."""

import argparse
from pathlib import Path

import numpy as np
import torch

import fastrbm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds lattice_pgm.npz")
    parser.add_argument("--hidden", type=int, default=100)
    parser.add_argument("--hidden-units", default="drelu")
    parser.add_argument("--l1-squared", type=float, default=0.001)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--test-rows", type=int, default=10_000)
    parser.add_argument("--ais-steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    with np.load(options.data / "lattice_pgm.npz") as file:
        rows = torch.from_numpy(file["sequences"]).long()
    train, test, n_sites = rows[: -options.test_rows], rows[-options.test_rows :], rows.shape[1]

    model = fastrbm.CategoricalRBM(
        n_sites, options.hidden, n_categories=20, hidden_units=options.hidden_units
    )
    fastrbm.fit(model, train, epochs=options.epochs, l1_squared=options.l1_squared, jump=False)
    estimate = fastrbm.ais(model, n_steps=options.ais_steps)
    for name, log_z in (("forward", estimate.log_z), ("reverse", estimate.reverse_log_z)):
        assert log_z is not None
        nats = model.log_prob(test, log_z=log_z).mean() / n_sites
        print(f"Test nats per site, by {name} AIS: {nats:.4f}")
    print(f"Standard error of log Z, per site: {estimate.stderr / n_sites:.4f}")


if __name__ == "__main__":
    main()
