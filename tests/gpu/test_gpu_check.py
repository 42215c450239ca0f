"""The logic of `make gpu-check`, on the CPU."""

import json
import sys

import pytest
import torch
from gpu_check import checks, flow_speed
from gpu_check.stages import Stage, run_all
from native_tools import ROOT, run

from fastrbm import ops


def python(name, code, **options):
    return Stage(name, [sys.executable, "-c", code], **options)


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def test_a_hang_is_cut_off_with_its_results_and_later_stages_still_run(tmp_path):
    stages = [
        python("hangs", """print('{"a": 1}\\n{"b"'); import time; time.sleep(600)""", reserve=0.97),
        python("fails", "raise SystemExit('broken')"),
        python("has no time", "", reserve=1),
        python(
            "looks back", f"print(open({str(tmp_path / 'report.json')!r}).read().count('failed'))"
        ),
    ]
    assert not run_all(stages, 100, tmp_path)
    hangs, fails, late, last = report_in(tmp_path)["stages"].values()
    assert (hangs["status"], hangs["results"]) == ("out of time", [{"a": 1}])
    assert (fails["status"], fails["last_lines"]) == ("failed", ["broken"])
    assert (late["status"], last["status"], last["last_lines"]) == ("out of time", "passed", ["1"])


@pytest.mark.parametrize("optional", [False, True])
def test_only_an_optional_stage_may_be_skipped(tmp_path, optional):
    stages = [python("runs", ""), python("cannot", "", why_skipped="absent", optional=optional)]
    assert run_all(stages, 100, tmp_path) == optional == report_in(tmp_path)["passed"]


@pytest.mark.parametrize(
    ("check", "flaw"),
    [
        (
            checks.graph_replay,
            lambda run, *given, **options: run(*given, **options | {"key": torch.tensor([1, 2])}),
        ),
        (checks.bad_values, lambda run, state, *given, **options: state),
    ],
    ids=["a frozen key", "no error"],
)
def test_a_check_fails_on_a_flawed_sampler(monkeypatch, check, flaw):
    check(torch.device("cpu"))
    gibbs = ops.gibbs
    monkeypatch.setattr(ops, "gibbs", lambda *given, **options: flaw(gibbs, *given, **options))
    with pytest.raises(AssertionError):
        check(torch.device("cpu"))


@pytest.mark.parametrize(
    "op", ["masked_linear", "gated_affine", "made_inverse", "spike_slab_gibbs"]
)
def test_a_wrong_op_is_not_passed_as_a_fast_one(monkeypatch, capsys, op):
    right = getattr(ops, op)

    def wrong(x, *given, **options):
        return right(x if x.dtype == torch.float64 else x * 1.1, *given, **options)

    monkeypatch.setattr(ops, op, wrong)
    monkeypatch.setattr(flow_speed, "interleave", lambda runs, rounds: [])
    assert flow_speed.main("cpu") == 1
    rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert op in {row["op"] for row in rows if "agreement" in row["errors"]}


def gpu_check(*arguments, **options):
    return run(
        sys.executable, "-m", "gpu_check", *arguments, cwd=ROOT, PYTHONPATH="tools", **options
    )


def test_a_failing_test_is_named_before_the_suite_ends(tmp_path):
    (tmp_path / "test_cut.py").write_text(
        "import os\ndef test_a(): assert 0\ndef test_b(): os._exit(9)"
    )
    command = sys.executable, "-m", "pytest", "-q", "-p", "gpu_check.failures", tmp_path
    run_all(
        [Stage("suite", list(map(str, command)), variables={"PYTHONPATH": str(ROOT / "tools")})],
        100,
        tmp_path,
    )
    (result,) = report_in(tmp_path)["stages"]["suite"]["results"]
    assert result["failed"].endswith("test_a") and "assert 0" in result["error"]


def test_without_a_gpu_it_fails_and_says_so(tmp_path):
    result = gpu_check(f"--out={tmp_path}", check=False, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 2 and "cannot use a GPU" in result.stderr


@pytest.mark.long
def test_a_rehearsal_passes_through_every_stage(tmp_path):
    gpu_check("--rehearse", "--seconds=800", f"--out={tmp_path}")
    stages = report_in(tmp_path)["stages"]
    assert [x["status"] for x in stages.values()] == ["passed"] * 6 + ["skipped"] * 2 + ["passed"]
    assert {"check": "graph_replay", "backend": "triton"} in stages["device"]["results"]
    assert {"check": "agreement", "backend": "triton"} in stages["flows"]["results"]
    assert {x["op"] for x in stages["flow-speed"]["results"]} > {"made_inverse", "gated_affine"}
    row, tempering = stages["speed"]["results"]
    assert "tempered_gibbs, triton" in {x["name"] for x in tempering["timings"]}
    assert row["device"] == "cpu"
    assert {"plain torch", "torch.compile, graph", "bare matmuls, graph"} < {
        x["name"] for x in row["timings"]
    }
