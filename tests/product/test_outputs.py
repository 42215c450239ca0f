"""What an output may replace, and what a killed run or a full disk leaves."""

import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import small_files
import torch
from small_files import QUICK

import fastrbm
from fastrbm.cli import main
from fastrbm.storage import atomic, files
from fastrbm.training import loop

run, base = small_files.run, small_files.base  # Fixtures

FORK = multiprocessing.get_context("fork")


def assert_needs_force(run, command, victim, message):
    before = Path(victim).read_bytes()
    error = run(command, 1).err
    assert message in error and "--force" in error and Path(victim).read_bytes() == before
    run(f"{command} --force")
    assert Path(victim).read_bytes() != before


def edit(path):
    Path(path).write_text(Path(path).read_text() + "late,1,2,3,4\n")


@pytest.mark.parametrize("model", ["new", "run"])
@pytest.mark.parametrize(
    "change", ["none", "link", "hard link", "rename", "copy", "edit, move model", "edit, move both"]
)
def test_no_result_replaces_the_training_file_unless_forced(run, model, change, monkeypatch):
    run(f"train birds.csv -o new --checkpoint run {QUICK}")
    stored = Path(model).read_bytes()
    assert b"birds" not in stored and os.getcwd().encode() not in stored
    os.mkdir("away")
    monkeypatch.chdir("away")
    model, victim = f"../{model}", "../birds.csv"
    if "edit" in change:
        edit(victim)
        model = shutil.move(model, ".")
    if change in ("copy", "edit, move both"):
        victim = shutil.copy(victim, ".")
    elif action := {"link": os.symlink, "hard link": os.link, "rename": os.rename}.get(change):
        action(victim, victim := "other.csv")
    assert_needs_force(run, f"sample {model} -n 2 --steps 1 -o {victim}", victim, "was trained")


@pytest.mark.parametrize("command", ["score", "transform", "impute"])
@pytest.mark.parametrize("victim", ["birds.csv", "held.csv"])
def test_the_files_of_an_earlier_training_stay_protected(run, command, victim):
    for name in ("held.csv", "more.csv"):
        edit("birds.csv")
        shutil.copy("birds.csv", name)
    edit("birds.csv")
    run(f"train birds.csv --validation held.csv -o first {QUICK}")
    run("train more.csv --init first -o second --epochs 1")
    assert_needs_force(run, f"{command} second more.csv -o {victim}", victim, "was trained")


def test_an_earlier_result_or_model_is_replaced(run):
    Path("new").touch()
    for _ in range(2):
        run(f"train birds.csv -o new {QUICK}")
        run("impute new birds.csv -o filled.csv")
    assert Path("filled.csv").read_bytes() == Path("birds.csv").read_bytes()


@pytest.mark.parametrize(
    ("command", "victim", "message"),
    [
        (f"train bits.npy {QUICK} -o", "notes", "a file that is no model"),
        (f"train bits.npy {QUICK} -o", "run", "a checkpoint"),
        (f"train bits.npy {QUICK} -o", "ladder", "a trajectory"),
        (f"train bits.npy {QUICK} -o new --save-trajectory", "model", "a model"),
        (f"train bits.npy {QUICK} -o new --save-trajectory", "notes", "no trajectory"),
        (f"train bits.npy {QUICK} -o new --plot", "model.svg", "a model"),
        ("sample model --steps 1 -o", "model.npy", "a model"),
    ],
)
@pytest.mark.filterwarnings("ignore::fastrbm.TemperingWarning")
def test_a_file_of_another_kind_is_replaced_only_if_forced(run, command, victim, message):
    Path("notes").write_text("precious")
    if victim in ("run", "ladder"):
        run(f"train bits.npy {QUICK} -o new --checkpoint run --save-trajectory ladder")
    elif "." in victim:
        shutil.copy("model", victim)
    assert_needs_force(run, f"{command} {victim}", victim, message)


def test_save_replaces_a_file_that_is_no_model_only_if_forced():
    before = Path("birds.csv").read_bytes()
    with pytest.raises(FileExistsError, match="force=True"):
        fastrbm.save(fastrbm.RBM(3, 2), "birds.csv")
    assert Path("birds.csv").read_bytes() == before
    fastrbm.save(fastrbm.RBM(3, 2), "birds.csv", force=True)
    fastrbm.save(fastrbm.RBM(4, 2), "birds.csv")
    assert fastrbm.load("birds.csv").n_visible == 4


def test_a_checkpoint_of_another_seed_is_refused_unless_it_records_none(run):
    command = f"train bits.npy {QUICK} -o new --checkpoint run"
    run(command)
    before = Path("run").read_bytes()
    assert "there --seed is 0, and here 1" in run(f"{command} --seed 1 --force", 1).err
    assert Path("run").read_bytes() == before
    model, state, _ = files.read("run")
    del state["caller"]
    files.write(model, "run", training=state)
    assert "Resuming" in run(f"{command} --seed 1").err


def test_a_pretrained_layer_of_another_seed_is_refused(run, monkeypatch):
    def interrupted(*arguments, **options):
        fastrbm.fit(*arguments, **options)
        raise KeyboardInterrupt

    command = f"train bits.npy {QUICK} --hidden 3,2 -o new --checkpoint run"
    with monkeypatch.context() as patch:
        patch.setattr(loop, "fit", interrupted)
        run(command, 130)
    assert "run.layer0 is the checkpoint of another" in run(f"{command} --seed 1", 1).err


def fit(path="run", data=None, **options):
    data = torch.eye(4).repeat(4, 1) if data is None else data
    return fastrbm.fit(
        fastrbm.RBM(4, 2), data, epochs=2, checkpoint=path, progress=False, **options
    )


def test_a_checkpoint_is_held_while_its_run_lives_and_no_longer(run):
    ours, theirs = FORK.Pipe()

    def linger(*_):
        # As a DataLoader's worker does, this child outlives the run.
        if os.fork() == 0:
            theirs.send(os.getpid())
        time.sleep(60)
        os._exit(0)

    before = os.listdir()
    (child := FORK.Process(target=lambda: fit(callbacks=[linger]))).start()
    assert ours.poll(60)
    worker = ours.recv()
    try:
        os.symlink("run", "link")
        with pytest.raises(RuntimeError, match="Another run is using the checkpoint link"):
            fit("link")
        assert "Another run" in run(f"train bits.npy {QUICK} -o new --checkpoint run", 1).err
        child.kill()
        child.join()
        assert len(fit().loss) == 2
    finally:
        child.kill()
        os.kill(worker, signal.SIGKILL)
    assert {*os.listdir()} == {*before, "run", "link"}


@pytest.mark.slow
def test_every_rank_is_refused_a_checkpoint_that_is_held_or_of_another_seed():
    def launch(more=""):
        command = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
        command += f" -m fastrbm train bits.npy {QUICK} -o new --checkpoint run {more}"
        environment = os.environ | {"PYTHONPATH": str(Path(fastrbm.__file__).parents[1])}
        arguments = [sys.executable, *command.split()]
        return subprocess.run(
            arguments, env=environment, capture_output=True, text=True, timeout=120
        )

    with atomic.reserving("run"):
        assert "error on rank 1: Another run is using" in launch().stderr
    assert launch().returncode == 0
    assert "there --seed is 0, and here 3" in launch("--seed 3").stderr


def test_a_checkpoint_keeps_the_alphabet(run):
    Path("family.fasta").write_text(">a\nXYZ\n>b\nZZY\n")
    run(f"train family.fasta --alphabet ZYX -o new --checkpoint run {QUICK}")
    run("sample run -n 20 --steps 1 -o new.fasta")
    assert {*"".join(Path("new.fasta").read_text().split()[1::2])} == {*"XYZ"}


def test_a_failed_run_frees_its_checkpoint_though_its_traceback_lives():
    with pytest.raises(ZeroDivisionError) as first:
        fit(callbacks=[lambda *_: 1 / 0])
    with pytest.raises(ValueError, match="other data") as second:
        fit(data=torch.eye(4).repeat(4, 1).flip(0) / 2)
    assert len(fit().loss) == 2 and first.tb and second.tb


def test_a_run_does_not_overwrite_one_that_overtook_it():
    class Slow(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            if not os.path.exists("run"):
                fit()
            return super().__getitem__(index)

    with pytest.raises(RuntimeError, match="Another run"):
        fit(data=Slow(torch.eye(4)))
    assert len(files.read("run").training["history"]["loss"]) == 2


@pytest.mark.parametrize("unnamed", [True, False])
def test_a_killed_writer_leaves_nothing_for_good(unnamed, monkeypatch):
    def doomed():
        with atomic.replacing("out") as file:
            file.write(bytes(10**5))
            os.kill(os.getpid(), signal.SIGKILL)

    if not unnamed:
        monkeypatch.setattr(atomic, "_unnamed", lambda folder: None)
    elif (probe := atomic._unnamed(Path())) is None:
        pytest.skip("this file system has no unnamed files")
    else:
        probe.close()
    before = {*os.listdir()}
    (child := FORK.Process(target=doomed)).start()
    child.join()
    assert len({*os.listdir()} - before) == (not unnamed)
    with atomic.replacing("out") as outer:
        outer.write(b"last")
        with atomic.replacing("out") as inner:  # It must spare the file of a living writer.
            inner.write(b"first")
    assert {*os.listdir()} == {*before, "out"} and Path("out").read_bytes() == b"last"


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        (f"train bits.npy {QUICK} -o new", 100),
        (f"train bits.npy {QUICK} -o new --checkpoint run", 100),
        (f"train bits.npy {QUICK} -o model --plot curves.png", 5000),
        (f"train bits.npy {QUICK} -o model --plot curves.pdf", 5000),
        *((f"transform model birds.csv -o out.{x}", 100) for x in ("csv", "npy", "npz")),
    ],
)
def test_a_write_that_finds_no_room_names_the_file(run, monkeypatch, command, limit):
    from fastrbm import plots  # noqa: F401  Matplotlib may write a cache as it is imported.

    # Python would cut short the bytecode of a module that it first imports under the limit.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before, limits = {*os.listdir()}, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        error = run(command, 1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"error: {command.split()[-1]}: File too large" in error
    assert {*os.listdir()} == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_standard_output_is_named(capsys, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["score", "model", "birds.csv"]) == 1
    assert "standard output: No space" in capsys.readouterr().err
