"""The main job: a 784 x 500 RBM on MNIST for 16 epochs, with the defaults of `fit`."""

import time
import warnings
from pathlib import Path

from mnist_files import load_mnist

import fastrbm
from gpu_check.findings import await_turn, finding, needs_gpu
from gpu_check.speed import epoch_seconds

# The CPU's test likelihood. Seeds and AIS move it by some tenths, so only a whole nat is a failure.
_CPU_NATS, _GOAL, _SLACK = -87.3, 0.3, 1.0


def check(device: str, folder: str) -> None:
    rows, hidden, epochs, steps = (64, 8, 2, 10) if device == "cpu" else (None, 500, 16, 10_000)
    train, test = (x[:rows].to(device) for x in load_mnist(Path(folder)))
    with finding("compiling", unless_passed=True):
        model = fastrbm.RBM(784, hidden, device=device)
        fastrbm.fit(model, train, epochs=1, progress=False)
        with warnings.catch_warnings(action="ignore", category=fastrbm.AISWarning):
            fastrbm.ais(model, n_steps=steps // 10, n_chains=128, data=train)
    await_turn(device)
    with finding("mnist") as figures:
        model, began = fastrbm.RBM(784, hidden, device=device), time.perf_counter()
        history = fastrbm.fit(model, train, epochs=epochs, progress=False)
        trained = time.perf_counter()
        estimate = fastrbm.ais(model, n_steps=steps, n_chains=128, data=train)
        nats, reverse = (
            model.log_prob(test, log_z=x).mean().item()
            for x in (estimate.log_z, estimate.reverse_log_z or estimate.log_z)
        )
        scoring = time.perf_counter() - trained
        figures |= {"nats": nats, "stderr": estimate.stderr, "seconds": history.seconds}
        figures["says"] = (
            f"{epochs} epochs take {trained - began:.1f} s, and each after the first "
            f"{epoch_seconds(history):.2f} s. In {scoring:.1f} s more, AIS gives {nats:.2f} ± "
            f"{estimate.stderr:.2f} test nats, or {reverse:.2f} in reverse (the goal is within "
            f"{_GOAL} of {_CPU_NATS})"
        )
        needs_gpu(device)
        assert abs(nats - _CPU_NATS) < _SLACK, f"{nats:.2f} nats is far from the CPU's"
