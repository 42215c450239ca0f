"""The logic of `make gpu-check`, on the CPU."""

import ensurepip
import fcntl
import json
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from gpu_check import kernels, models, plan, speed
from gpu_check.findings import finding
from gpu_check.report import Report
from gpu_check.runner import MARK, READY, Check, run_all
from gpu_check.timed import TIMED
from native_tools import ROOT, copy_project, run
from simulated_device import simulated

import fastrbm
from fastrbm import ops
from fastrbm.io.text import decoded


def python(name, code="", **options):
    return Check(name, [sys.executable, "-S", "-c", code], **options)


def archived(folder, name="report.json"):
    with zipfile.ZipFile(folder / "gpu-check.zip") as archive:
        text = archive.read(name).decode()
    return json.loads(text) if name.endswith(".json") else text


def statuses(report):
    return {name: x["status"] for name, x in report["checks"].items()}


@pytest.fixture
def run_checks(tmp_path):
    def run_them(*checks, seconds=100):
        report = Report(checks, {}, tmp_path / "out")
        run_all(checks, report.record, seconds=seconds, jobs=3, logs=tmp_path)
        return archived(tmp_path / "out")

    return run_them


def saying(status):
    line = MARK + json.dumps({"name": "it", "status": status, "reason": "why", "says": "a figure"})
    return f"print({line!r})\n"


HANG = "import time; time.sleep(600)"


def test_a_hang_or_a_crash_fails_only_itself_and_keeps_its_findings(run_checks, tmp_path):
    report = run_checks(
        python("a/hangs", saying("passed") + f"print('{MARK}{{'); {HANG}", timeout=3),
        python("a/crashes", "import os; print('last words'); os.kill(os.getpid(), 9)"),
        python("a/finds", saying("passed") + saying("failed")),
        python("b/cannot-tell", saying("skipped")),
        python("b/cannot-run", "raise SystemExit(1)", why_skipped="absent"),
        python("b/passes", "print('x' * 10**6)"),
    )
    assert [*statuses(report).values()] == [
        "timed out",
        *["failed"] * 2,
        *["skipped"] * 2,
        "passed",
    ]
    assert report["verdict"] == "failed"
    assert [x["status"] for x in report["checks"]["a/hangs"]["findings"]] == ["passed"]
    assert [x.name for x in (tmp_path / "out").iterdir()] == ["gpu-check.zip"]
    summary = archived(tmp_path / "out", "summary.txt")
    assert "a/hangs: a figure" in summary and "a/crashes: exit status -9. last words" in summary
    assert 10**4 < len(archived(tmp_path / "out", "logs/b/passes.log")) < 10**5


def test_running_out_of_time_is_no_failure(run_checks):
    report = run_checks(
        python("suite", HANG, timeout=0.1, open_ended=True),
        python("cut", HANG, alone=True),
        python("not begun"),
        seconds=2,
    )
    assert [*statuses(report).values()] == ["cut short", "unfinished", "unfinished"]
    assert report["verdict"] == "no failure so far"


@pytest.mark.parametrize(("code", "seconds"), [("raise SystemExit(1)", 100), (HANG, 0.3)])
def test_nothing_runs_without_the_build(run_checks, code, seconds):
    report = run_checks(python("build", code, alone=True, vital=True), python("a"), seconds=seconds)
    assert (report["verdict"], statuses(report)["a"]) == ("failed", "unfinished")


def test_a_lone_check_runs_beside_nothing_and_finds_the_archive_whole(run_checks, tmp_path):
    def locking(mode):
        return f"import fcntl, os, time; fcntl.flock(f := open({__file__!r}), {mode})\n"

    def meeting(own, other):
        """Each waits for the other, so they must run at once."""
        own, other = (repr(str(tmp_path / x)) for x in (own, other))
        return f"open({own}, 'w')\nwhile not os.path.exists({other}): time.sleep(0.01)\n"

    shared, alone = (locking(x | fcntl.LOCK_NB) for x in (fcntl.LOCK_SH, fcntl.LOCK_EX))
    looks = f"import zipfile; z = zipfile.ZipFile({str(tmp_path / 'out/gpu-check.zip')!r})\n"
    report = run_checks(
        python("a", shared + meeting("a", "b") + "time.sleep(0.5)", timeout=30),
        python("b", shared + meeting("b", "a") + "os.fork() or time.sleep(60)", timeout=30),
        python("t", alone + looks + "print(z.read('summary.txt')); time.sleep(0.5)", alone=True),
        python("c", shared),
    )
    assert report["verdict"] == "passed"
    assert "a: 1 passed" in archived(tmp_path / "out", "logs/t.log")


def test_timings_get_ready_together_and_then_take_turns(run_checks, tmp_path):
    def timing(name, other=None):
        met = f"while not os.path.exists({str(tmp_path / other)!r}): pass\n" if other else ""
        code = (
            f"import fcntl, os, sys, time; f = open({__file__!r})\n"
            f"fcntl.flock(f, {fcntl.LOCK_SH | fcntl.LOCK_NB})\n"
            f"open({str(tmp_path / name)!r}, 'w')\n"
            f"{met}fcntl.flock(f, {fcntl.LOCK_UN}); print({READY!r}); sys.stdin.read()\n"
            f"fcntl.flock(f, {fcntl.LOCK_EX | fcntl.LOCK_NB}); time.sleep(0.3)"
        )
        return python(name, code, timed=True, timeout=30)

    crash = python("crash", "raise SystemExit(1)", timed=True)
    report = run_checks(timing("a", "b"), timing("b", "a"), crash, timing("c"), timing("d"))
    assert [*statuses(report).values()] == ["passed", "passed", "failed", "passed", "passed"]


def names(only=(), skip=(), start=None):
    return [x.name for x in plan.chosen(plan.Plan("cuda", None).checks(), only, skip, start)]


def test_a_choice_of_checks_keeps_the_build():
    assert names(["reach/fit*", "models/rbm", "kernels/cuda/gibbs"]) == [
        *("build", "kernels/cuda/gibbs", "reach/fit-784x500-batch-128", "models/rbm")
    ]
    assert names(["reach"], ["build", "*/host"], "reach/launches") == [
        "reach/launches",
        "reach/mnist",
    ]
    assert len(everything := names()) == len(set(everything))
    with pytest.raises(ValueError, match="no check is named 'model'"):
        names(["model"])


def test_every_kind_of_model_is_placed_on_the_device():
    kinds = {x for x in vars(fastrbm).values() if isinstance(x, type) and hasattr(x, "impute")}
    kinds.remove(fastrbm.BoltzmannMachine)  # It is only a base.
    assert {type(x.make()) for x in models.KINDS.values()} == kinds


@pytest.fixture
def findings(capsys):
    def read():
        lines = [x for x in capsys.readouterr().out.splitlines() if x.startswith(MARK)]
        return {x["name"]: x["status"] for x in (json.loads(y.removeprefix(MARK)) for y in lines)}

    return read


def test_a_fallback_fails_a_finding_without_stopping_it(findings):
    for text in ("It cannot capture a CUDA graph.", "It has switched off a kernel.", "It doubts."):
        with finding(text):
            warnings.warn(text, RuntimeWarning, stacklevel=1)
    assert [*findings().values()] == ["failed", "failed", "passed"]


def test_what_only_a_gpu_can_fail_is_skipped_and_a_flawed_sampler_fails(monkeypatch, findings):
    skipped = dict.fromkeys(["no_host_reads", "side_stream", "graph_replay"], "skipped")
    kernels.check("cpu", "default", "gibbs")
    assert findings() == {"agreement": "passed", "late_error": "passed", **skipped}
    monkeypatch.setattr(ops, "gibbs", lambda state, *_, **__: [state[0] + state[0].itemsize])
    kernels.check("cpu", "default", "gibbs")
    assert findings() == {"agreement": "failed", "late_error": "failed", **skipped}


def test_on_a_device_a_sampler_that_repeats_itself_in_a_graph_fails(monkeypatch, findings):
    gibbs = ops.gibbs
    with simulated():
        frozen = torch.tensor([3, 4], device="cuda")
        for name, fallback in (("sound", None), ("frozen", frozen)):

            def sampler(*given, key, fallback=fallback, **options):
                return gibbs(*given, key=fallback if key is None else key, **options)

            monkeypatch.setattr(ops, "gibbs", sampler)
            with finding(name):
                kernels.graph_replay("cuda", kernels.OPS["gibbs"])
    assert findings() == {"sound": "passed", "frozen": "failed"}


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("masked_linear", "made-784x512-rows-256"),
        ("gated_affine", "gated-784-rows-8192"),
        ("made_inverse", "inverse-784x512-rows-256"),
        ("spike_slab_gibbs", "gibbs-spike-slab-784x500"),
    ],
)
def test_a_wrong_op_is_not_passed_as_a_fast_one(monkeypatch, findings, op, name):
    right = getattr(ops, op)

    def wrong(x, *given, **options):
        return right(x if x.dtype == torch.float64 else x * 1.1, *given, **options)

    for function, status in ((right, "passed"), (wrong, "failed")):
        monkeypatch.setattr(ops, op, function)
        speed.agreement("cpu", TIMED[name])
        assert [*findings().values()] == [status]


def test_a_failing_test_is_named_before_the_suite_ends(run_checks, tmp_path):
    (test := tmp_path / "test_cut.py").write_text(
        "import os\ndef test_a(): assert 0\ndef test_b(): os._exit(0)"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "gpu_check.suite", str(test)]
    report = run_checks(Check("suite", command, variables={"PYTHONPATH": str(ROOT / "tools")}))
    assert report["verdict"] == "failed"
    (result,) = report["checks"]["suite"]["findings"]
    assert result["name"].endswith("test_a") and "assert 0" in result["reason"]


def test_text_is_read_without_chardet(monkeypatch):
    monkeypatch.setitem(sys.modules, "chardet", None)
    for encoding in ("utf-8", "utf-8-sig"):
        assert decoded("é;b".encode(encoding), None) == ("é;b", encoding)
    raw = "é;b".encode("cp1252")
    assert decoded(raw, "cp1252") == ("é;b", "cp1252")
    with pytest.raises(ValueError, match="--encoding"):
        decoded(raw, None)


def test_the_setuptools_that_comes_with_python_reads_the_project(tmp_path):
    wheels = [*Path(ensurepip.__file__).parent.glob("_bundled/setuptools-*.whl")]
    if not wheels:
        pytest.skip("this Python comes with no setuptools")
    command = sys.executable, "setup.py", "--name", "--license"
    result = run(*command, cwd=copy_project(tmp_path), PYTHONPATH=wheels[0])
    assert result.stdout.split()[-2:] == ["fastrbm", "MIT"]


def gpu_check(*arguments, **options):
    return run(
        sys.executable, "-m", "gpu_check", *arguments, cwd=ROOT, PYTHONPATH="tools", **options
    )


def test_without_a_gpu_it_fails_and_says_so(tmp_path):
    result = gpu_check(f"--out={tmp_path}", check=False, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 2 and "cannot use a GPU" in result.stderr


def test_a_run_that_ends_early_says_how_to_go_on(tmp_path):
    result = gpu_check(
        "--rehearse", "--only=models", "--skip=build", "--seconds=0", "--out", tmp_path
    )
    assert "--start models/rbm\n" in result.stdout
    assert statuses(archived(tmp_path)) == {f"models/{x}": "unfinished" for x in models.KINDS}


@pytest.mark.long
@pytest.mark.parametrize("stage", sorted({name.partition("/")[0] for name in names()}))
def test_a_rehearsal_fails_nowhere_and_gives_no_time(stage, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(64, 28, 28))
    np.savez(tmp_path / "mnist.npz", x_train=images, x_test=images)
    gpu_check(
        "--rehearse", "--seconds=850", f"--only={stage}", "--data", tmp_path, "--out", tmp_path
    )
    report = archived(tmp_path)
    can_pass = stage not in ("build", "suite", "memcheck", "racecheck")
    assert report["verdict"] == ("passed" if can_pass else "nothing checked")
    assert not any("says" in x for check in report["checks"].values() for x in check["findings"])
