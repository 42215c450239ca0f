"""Timing rivals in turn, so that a change in the machine's speed falls on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm.benchmark.workloads import Workload

BASELINE = "plain torch"

# A turn repeats a short call until it has lasted this many seconds.
_SHORTEST_TURN = 0.02


@dataclass(frozen=True)
class Timing:
    """Seconds for a call, and the speed against the baseline's turn in the same round."""

    name: str
    seconds: float
    speedup: float
    speedup_quartiles: tuple[float, float]


def _time(run: Callable[[], Tensor], calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        result = run()
    if not result.is_cpu:
        torch.accelerator.synchronize(result.device)
    return (time.perf_counter() - began) / calls


def captured(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Warm a call up, record it in a CUDA graph, and return a function that replays it."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            run()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def take_turns(
    rivals: Mapping[str, Callable[[], Tensor]], rounds: int, *, pause: float = 0.0
) -> list[dict[str, float]]:
    """Return each rival's seconds for a call in each of ``rounds``, after a warm-up.

    ``pause`` is the seconds before a round in which the last rival's threads may stop spinning.
    """
    # A turn's length follows the best time so far. If one stalled call set it, the rival would
    # make a single call in every turn, on cold caches.
    best = {name: min(_time(run, 1), _time(run, 1)) for name, run in rivals.items()}
    turns = []
    for _ in range(rounds):
        time.sleep(pause)
        turn = {
            name: _time(run, 1 + int(_SHORTEST_TURN / best[name])) for name, run in rivals.items()
        }
        best = {name: min(best[name], turn[name]) for name in rivals}
        turns.append(turn)
    return turns


def summarise(turns: Sequence[Mapping[str, float]], baseline: str = BASELINE) -> list[Timing]:
    """Return each rival's medians over the rounds."""
    timings = []
    for name in turns[0]:
        ratios = torch.tensor([turn[baseline] / turn[name] for turn in turns], dtype=torch.float64)
        low, median, high = ratios.quantile(ratios.new_tensor([0.25, 0.5, 0.75])).tolist()
        seconds = statistics.median(turn[name] for turn in turns)
        timings.append(Timing(name, seconds, median, (low, high)))
    return timings


def interleave(rivals: Mapping[str, Callable[[], Tensor]], rounds: int) -> list[Timing]:
    """Return medians over ``rounds``, after a warm-up. One rival must be named `BASELINE`."""
    return summarise(take_turns(rivals, rounds))


def compare(workload: Workload, rounds: int) -> list[Timing]:
    """Time fastrbm, plain torch and the bare matrix products, in that order."""
    rivals = {
        "fastrbm": workload.run_fastrbm,
        BASELINE: workload.run_plain_torch,
        "bare matmuls": workload.run_bare_matmuls,
    }
    return interleave(rivals, rounds)
