"""Two gloo processes on loopback, under torchrun."""

import os
import re
import socket
import subprocess
import sys

import pytest
import torch
import two_ranks
from oracle import assert_identical
from rbms import likelihood, two_clusters
from test_balance import shares_of
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fastrbm
from fastrbm.storage import files

pytestmark = pytest.mark.slow


def torchrun(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *arguments]
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, env=os.environ | variables, check=True, timeout=900)


def launch(folder):
    torchrun(two_ranks.__file__, folder)
    return [torch.load(folder / f"rank{rank}") for rank in range(2)]


LEAVING = """
import atexit, os, pathlib, torch, fastrbm

@atexit.register
def after_fastrbm_has_left():
    if any("gloo" in x.read_text() for x in pathlib.Path("/proc/self/task").glob("*/comm")):
        os._exit(1)

fastrbm.fit(fastrbm.RBM(4, 2), torch.eye(4).repeat(8, 1), epochs=1, progress=False)
"""


def test_no_thread_of_the_group_outlives_python():
    """One that frees a tensor while Python ends aborts the process."""
    torchrun("--no-python", sys.executable, "-c", LEAVING)


def test_two_ranks(tmp_path, subtests):
    first, second = launch(tmp_path)

    for kind in two_ranks.RUNS:
        with subtests.test(
            "they keep identical parameters and histories, also on resuming", kind=kind
        ):
            for other in (second[kind], first["resumed"][kind], second["resumed"][kind]):
                assert_identical(other, first[kind])
            assert not (tmp_path / f"{kind}.1").exists()

    with subtests.test("without epochs they choose alike, on shards too"):
        assert_identical(first["searches"], second["searches"])
        assert_identical(*first["searches"][1:])
        assert all(score > independent + 1 for _, score, independent in first["searches"])

    with subtests.test("they reach the likelihood of one process"):
        model, rows = fastrbm.RBM(12, 4), two_ranks.seeded(two_clusters, 500)
        held_out = two_clusters(20_000)
        model.load_state_dict(two_ranks.long_run(rows))
        alone = likelihood(model, held_out)
        for name in ("own shards", "same data"):
            assert_identical(first[name], second[name])
            model.load_state_dict(first[name])
            assert likelihood(model, held_out) == pytest.approx(alone, abs=0.05)

    with subtests.test("clusters get their shares, even those that one rank never sees"):
        assert_identical(first["clusters"], second["clusters"])
        x, weights, centres = two_ranks.sequences()
        right = torch.cdist(x[:, 0], centres).argmin(1).bincount(weights) / weights.sum()
        for state in first["clusters"]:
            fitted = fastrbm.GaussianRBM(30, 6)
            fitted = fitted if "weight" in state else fastrbm.Recurrent(fitted, hidden_size=4)
            fitted.load_state_dict(state)
            drawn = (
                fitted.sample(8000)[None] if "weight" in state else fitted.sample(4000, n_frames=4)
            )
            assert_close(shares_of(drawn, centres), right, atol=0.03, rtol=0)

    for name in ("dataset", "loader"):
        with subtests.test("they divide each epoch's rows and draw different chains", name=name):
            assert sorted(first[name] + second[name]) == sorted(2 * [*range(20)])
            assert 10 < len(set(first[name])) < 20
            ours, theirs = (
                x["chains"]["chains"][0] for x in files.read(tmp_path / name).training["ranks"]
            )
            assert (ours != theirs).float().mean() > 0.2

    with subtests.test("they capture and replay together, and as they would step eagerly"):
        for own in (first, second):
            assert_identical(own["replayed"][0], first["eager"][0])
            assert own["replayed"][1] > 15 and own["replayed"][1:] == first["replayed"][1:]
            assert (own["eager"][1], own["replayed"][3]) == (0, 0)

    with subtests.test("one rank's callback makes both capture again"):
        assert first["logged"][1:] == second["logged"][1:] != first["replayed"][1:]
        assert_identical(first["logged"][0], first["eager"][0])

    with subtests.test("a replay that is wrong on one rank makes both go on eagerly"):
        assert_identical(first["frozen"][0], second["frozen"][0])
        assert first["frozen"][1::2] == second["frozen"][1::2] == (1, 1)

    with subtests.test("shards with equal moments are each read whole"):
        assert first["alike shards"] == second["alike shards"] == 2 * 20

    with subtests.test("ais pools chains from different streams"):
        ours, theirs = first["ais"], second["ais"]
        assert ours.pop("doubts") == theirs.pop("doubts") == ()
        assert_identical(ours, theirs)
        # From a mode's own base many chains never change, and so have equal weights.
        weights = ours["log_weights"]
        assert len(weights) == 201 and (weights[:100] != weights[101:]).float().mean() > 0.5
        for prefix in ("", "reverse_"):
            error = ours[f"{prefix}log_z"] - fastrbm.exact_log_z(model)
            assert abs(error) < 5 * ours[f"{prefix}stderr"] < 0.2

    with subtests.test("a call with distributed=False is that of a plain process"):
        assert_identical(first["alone"], two_ranks.short_run("binary", 0))

    for kind, (parameters, chains) in first["own loop"].items():
        with subtests.test("the loss works in DistributedDataParallel", kind=kind):
            assert_identical(parameters, second["own loop"][kind][0])
            assert not torch.equal(chains, second["own loop"][kind][1])

    with subtests.test("both raise, and both stop"):
        assert first["errors"] == second["errors"] and first["stopped"] == second["stopped"] == 1
        causes = "checksum", "epochs is 1 on rank 0 and 2", "fewer rows", "not exist", "diverged"
        assert all(map(re.search, causes, first["errors"])), first["errors"]

    with subtests.test("one process takes over their checkpoint, unless they held shards"):
        _, history = two_ranks.short_run("binary", 5, checkpoint=tmp_path / "binary.0")
        assert history == first["binary"][1]
        loader = DataLoader(rows[:20], 5)
        with pytest.raises(ValueError, match="number of shards is 2"):
            fastrbm.fit(
                fastrbm.RBM(12, 2),
                loader,
                checkpoint=tmp_path / "loader",
                jump=False,
                **two_ranks.SHORT,
            )
