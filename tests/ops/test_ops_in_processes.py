"""Signals, memory, forks and Python threads. Time limits here only catch a hang."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import op_calls
import pytest
from oracle import assert_identical, random_model, random_state

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and fork")

PRELUDE = """
import os, signal, threading
import torch
import fastrbm
from fastrbm import ops

torch.set_num_threads(2)
layers, key = [ops.Bernoulli(0.0)] * 2, torch.tensor([1, 0])

def problem(chains, units):
    return [torch.zeros(chains, units), None], [0.1 * torch.randn(units, units)], layers
"""


def output_of(script):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@posix_only
def test_ctrl_c_stops_an_endless_call_and_the_next_call_works():
    script = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    small, large, betas = problem(1, 3), problem(512, 1024), torch.zeros(10**7)
    before = ops.gibbs(*large, key=key)
    for call in (
        lambda: ops.gibbs(*small, steps=10**15),
        lambda: ops.gibbs(*large, steps=10**15),
        lambda: ops.mean_field(*large, steps=10**15),
        lambda: ops.anneal(*large, base=layers, betas=betas),
        lambda: ops.tempered_gibbs(*problem(2, 3), base=layers, betas=[0, 1], steps=10**15),
    ):
        try:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            call()
        except KeyboardInterrupt:
            print("stopped")
    print(all(map(torch.equal, before, ops.gibbs(*large, key=key))))
    """
    assert output_of(script) == ["stopped"] * 5 + ["True"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_steps_or_calls():
    # A child inherits ru_maxrss from its parent, but not VmHWM.
    script = """
    def peak_after(given, steps, calls=1):
        for _ in range(calls):
            ops.gibbs(*given, steps=steps)
            ops.anneal(*given, base=layers, betas=torch.linspace(0, 1, steps + 1))
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    given = problem(256, 64)
    for name, steps, calls in [("cpu", 10_000, 300), ("reference", 150, 1)]:
        with fastrbm.backend(name):
            before = peak_after(given, 5, calls=3)
            peak_after(given, steps)
            print(peak_after(given, 1, calls) - before)
    """
    # Keeping every state would take 39 MiB natively, as bits, and 19 MiB in the reference.
    native, reference = map(int, output_of(script))
    assert native < 8 * 1024
    assert reference < 8 * 1024


@posix_only
def test_a_forked_child_with_one_thread_gets_the_parents_result():
    script = """
    given = problem(256, 256)
    expected = ops.gibbs(*given, steps=3, key=key)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        torch.set_num_threads(1)
        same = all(map(torch.equal, expected, ops.gibbs(*given, steps=3, key=key)))
        os._exit(0 if same else 1)
    print(os.waitpid(child, 0)[1])
    """
    assert output_of(script) == ["0"]


def test_calls_from_several_python_threads_do_not_disturb_each_other():
    models = [random_model("GBB", (200 + i, 130, 70)) for i in range(4)]
    jobs = [(op, random_state(model, 100), model) for model in models for op in op_calls.LAYERED]

    def run(job):
        return job[0](*job[1:])

    expected = list(map(run, jobs))
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(run, jobs * 3)), expected * 3)


def test_a_torch_without_dlpacks_c_functions_gives_the_same_bits():
    script = """
    torch.manual_seed(0)
    state, (weight,), _ = problem(3, 40)
    for each in (weight, weight.T, weight.flip(0)[:, 1:]):
        print(ops.gibbs(state, [each], layers, steps=3, key=key)[0].tolist())
    """
    hide = "\n    torch.Tensor.__dlpack_c_exchange_api__ = None"
    assert output_of(hide + script) == output_of(script)
