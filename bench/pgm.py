"""Time sweeps of categorical sites and dReLU units beside those of PGM (Tubiana, 2020)."""

import argparse
import importlib
import sys
from pathlib import Path

import torch
from torch import Tensor

from bench.jobs import Run, repeat, same_law
from bench.measure import MOST_ROUNDS, hardware
from fastrbm import ops
from fastrbm.benchmark.timing import summarise, take_turns

SITES, LETTERS, HIDDEN = 31, 21, 100


def _rival(weight: Tensor, bias: Tensor, hidden: Tensor, start: Tensor, steps: int) -> Run:
    """``hidden`` has dReLU's four parameters as rows. A call returns the hidden units."""
    threads = torch.get_num_threads()
    importlib.import_module("numba").set_num_threads(threads)
    torch.set_num_threads(threads)  # Numba has reset the OpenMP runtime that they share.
    model = importlib.import_module("rbm").RBM(SITES, HIDDEN, "Potts", "dReLU", n_cv=LETTERS)
    model.weights = weight.T.contiguous().view(HIDDEN, SITES, LETTERS).numpy()
    model.vlayer.fields = bias.numpy()
    # Its thresholds multiply |h| in the energy.
    model.hlayer.theta_plus, model.hlayer.theta_minus = -hidden[0].numpy(), hidden[1].numpy()
    model.hlayer.gamma_plus, model.hlayer.gamma_minus = hidden[2:].numpy()

    def run() -> Tensor:
        state = start.short().numpy(), torch.empty(len(start), HIDDEN).numpy()
        return torch.from_numpy(repeat(model.markov_step, state, steps)[1])

    return run


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Compare each unit's mean too, which a wrong sign of a bias or a weight would move."""
    error = ((found.var(0) + expected.var(0)) / len(found)).sqrt()
    gap = (found.mean(0) - expected.mean(0)).abs()
    return same_law(found, expected) and bool((gap <= 6 * error).all())


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench.pgm", description=__doc__)
    parser.add_argument("clone", type=Path, help="of github.com/jertubiana/PGM")
    parser.add_argument("--chains", type=int, default=256, help="(default: 256)")
    parser.add_argument("--steps", type=int, default=20, help="sweeps in a call (default: 20)")
    options = parser.parse_args()
    if not (options.clone / "source/rbm.py").is_file():
        parser.error(f"{options.clone} has no source/rbm.py")
    if min(options.chains, options.steps) < 1:
        parser.error("--chains and --steps must be at least 1")
    sys.path.append(str(options.clone / "source"))

    # The inputs are of order 1, so that nearly every site changes in a sweep.
    torch.manual_seed(0)
    weight, bias = torch.randn(SITES * LETTERS, HIDDEN) / 10, torch.randn(SITES, LETTERS) / 2
    hidden = torch.cat([torch.randn(2, HIDDEN) / 2, 0.8 + 1.2 * torch.rand(2, HIDDEN)])
    layers = ops.Categorical(bias), ops.DReLU(*hidden)

    def runs(chains: int, steps: int) -> dict[str, Run]:
        start = torch.randint(LETTERS, (chains, SITES))
        return {
            "fastrbm": lambda: ops.gibbs((start, None), [weight], layers, steps=steps)[1],
            "PGM": _rival(weight, bias, hidden, start, steps),
        }

    if not _agree(*(run() for run in runs(4096, 10).values())):
        raise RuntimeError("fastrbm disagrees with PGM.")
    # The rival's threads spin on after its turn, and the first turn after a pause finds the cores
    # asleep.
    square = torch.rand(512, 512)
    timed = {"waking": lambda: square @ square, **runs(options.chains, options.steps)}
    _, own, rival = summarise(take_turns(timed, MOST_ROUNDS, pause=0.15), "PGM")
    print(hardware())
    print(
        f"{SITES} sites of {LETTERS} × {HIDDEN} dReLU units, {options.chains} chains, "
        f"{options.steps} sweeps: fastrbm {1e3 * own.seconds:.2f} ms, "
        f"PGM {1e3 * rival.seconds:.2f} ms, {own.speedup:.1f} times as fast "
        "({:.1f} to {:.1f})".format(*own.speedup_quartiles)
    )


if __name__ == "__main__":
    main()
