"""Writes this format version's missing files: ``PYTHONPATH=tests python tests/stored/write.py``.

Later releases must go on opening them, so they are never written again. Beside each file of
training state, a JSON file records what followed from it in the release that wrote it.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from every_model import KINDS, data_for
from stored import sequels
from stored.runs import OTHERS, RUNS, Interrupted, build, set_trap

import fastrbm
from fastrbm.storage.files import FORMAT_VERSION

FOLDER = Path(__file__).with_name(f"v{FORMAT_VERSION}")
# Version 2 changed the state of training, and added the modes. These files have each form.
CHANGED = (
    *("binary.", "deep-gaussian.", "rnn-slab.", "categorical.checkpoint", "flow-gaussian."),
    *("clockwork-", "gradient-whitened", "adaptive-rate", "mid-epoch", "tempered.", "tempering."),
    "fitted-",
)
SEEDS = range(48)
LURE = 100


class Unrestorable(torch.Generator):
    """A run that resumes with this keeps its own seed."""

    def set_state(self, state):
        return self


def write_model(kind, path):
    model = build(kind)
    for parameter in model.parameters():
        parameter.detach().add_(0.3 * torch.randn_like(parameter))
    x = model.sample(2, steps=1) if kind in OTHERS and kind != "made" else data_for(kind, 2)
    x = x[1][None] if "rnn" in kind else x
    results = {"x": x, "forward": model(x)}
    results |= {} if kind == "made" else {"free_energy": model.free_energy(x)}
    fastrbm.save(model, path, metadata={name: value.tolist() for name, value in results.items()})


def write_fitted(kind, path):
    fastrbm.fit(model := build(kind), data_for(kind, 8), epochs=1, progress=False)
    fastrbm.save(model, path, metadata={"modes": machine_of(model).modes.tolist()})


def write_rectified(path):
    model = fastrbm.CategoricalRBM(3, 2, n_categories=4, hidden_units="drelu", mask=torch.eye(3, 2))
    fastrbm.fit(model, x := torch.randint(4, (16, 3)), epochs=4, progress=False)
    results = {"x": x, "modes": model.modes, "free_energy": model.free_energy(x)}
    fastrbm.save(model, path, metadata={name: value.tolist() for name, value in results.items()})


def machine_of(model):
    return getattr(model, "base", model).machine


def write_checkpoint(name, _=None):
    run = RUNS[name]
    if run.ranks > 1 and "RANK" not in os.environ:
        launcher = "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={run.ranks}"
        subprocess.run([sys.executable, *launcher, __file__, name], check=True)
        return

    def stop(model, history):
        last = len(history.loss) == run.stop
        if run.trapped:
            set_trap(model) if last else set_trap(model, LURE)
        return last

    with suppress(Interrupted):
        run.fit(FOLDER / f"{name}.checkpoint", stop, failing=True)


def write_trajectory(path):
    fastrbm.save(RUNS["categorical"].fit(None, lambda *_: False)[1].trajectory, path)


def write_transformer(kind, method, path):
    options = {"batch_size": 64, "n_iter": 8, "random_state": 0, **sequels.TRANSFORMERS[kind]}
    transformer = fastrbm.sklearn.RBMTransformer(**options)
    for _ in range(12 if method == "partial_fit" else 1):
        getattr(transformer, method)(sequels.stream_rows(kind))
    path.write_bytes(pickle.dumps(transformer))


def write_loss(name, path):
    loss, rows = sequels.loss_for(name)
    if trapped := "binary" in sequels.LOSSES[name][0]:
        set_trap(loss.model, LURE)
    for _ in range(3):
        loss(rows)
    if trapped:
        set_trap(loss.model)
    torch.save(loss.state_dict(), path)


def write_ladder(path):
    model, sampler = build("binary"), sequels.LADDER
    state = sampler.init(model, 32)
    state, _ = sampler.step(model, state, repeats=200)  # The ladder moves.
    set_trap(model, LURE)
    state, _ = sampler.frozen().step(model, state)
    set_trap(model)
    torch.save({"model": model.state_dict(), "state": state}, path)


def summary(samples):
    """Return each measure's mean over the seeds, and its root-mean-square distance from that."""
    found = {}
    for name in samples[0]:
        values = torch.stack([torch.as_tensor(x[name]).double().flatten() for x in samples])
        numbers = values.var(0).sum().sqrt().item(), *values.mean(0).tolist()
        spread, *mean = (float(f"{x:.4g}") for x in numbers)
        found[name] = {"mean": mean, "spread": spread}
    return found


def seeded(function, *arguments):
    return [(torch.manual_seed(seed), function(*arguments))[1] for seed in SEEDS]


def record_run(name, file):
    def resume():
        with tempfile.TemporaryDirectory() as folder:
            generator = Unrestorable().manual_seed(torch.initial_seed())
            return sequels.resume(name, file, Path(folder), generator)

    curves, moves = zip(*seeded(resume), strict=True)
    kept, following = {}, []
    for key, curve in curves[0].items():
        # Only the epochs before the checkpoint took the same time in every sequel.
        clock = "/".join([*key.split("/")[:-1], "seconds"])
        n = sum(x == y for x, y in zip(curves[0][clock], curves[1][clock], strict=True))
        kept[key] = curve[:n]
        if len(curve) > n and key != clock:
            following.append((key, n))
    return {
        "kept": kept,
        "lengths": {key: len(curve) for key, curve in curves[0].items()},
        "next": summary([{key: x[key][n] for key, n in following} for x in curves]),
        "moves": summary(moves),
    }


def record_transformer(kind, file):
    def stream_on():
        transformer = sequels.unpickled(file)
        transformer._generator.manual_seed(torch.initial_seed())
        return sequels.stream_on(transformer, kind)

    transformer = sequels.unpickled(file)
    return {
        "answers": {k: x.tolist() for k, x in sequels.answers(transformer, kind).items()},
        "history": sequels.curves(transformer.history_) if hasattr(transformer, "history_") else {},
        "moves": summary(seeded(stream_on)),
    }


def record_call(function, file):
    return summary(seeded(function, file))


def stored_files():
    """Yield each file's path, and the functions of that which write it and record its sequel."""
    for name, *functions in _every_file():
        is_first = not name.startswith(CHANGED) or name.endswith((".safetensors", ".fit.pickle"))
        yield (FOLDER.with_name("v1") if is_first else FOLDER) / name, *functions


def _every_file():
    for kind in [*KINDS, *OTHERS]:
        yield f"{kind}.safetensors", partial(write_model, kind), None
    for kind in ("binary", "scaled-deep-gaussian", "rnn-flow-slab"):
        yield f"fitted-{kind}.model", partial(write_fitted, kind), None
    yield "fitted-drelu.model", write_rectified, None
    yield "categorical.trajectory", write_trajectory, None
    for name, run in RUNS.items():
        yield run.file.format(name), partial(write_checkpoint, name), partial(record_run, name)
    for kind in sequels.TRANSFORMERS:
        for method in ("fit", "partial_fit"):
            write = partial(write_transformer, kind, method)
            yield f"{kind}.{method}.pickle", write, partial(record_transformer, kind)
    for name in sequels.LOSSES:
        record = partial(record_call, partial(sequels.call_loss, name))
        yield f"{name}.loss", partial(write_loss, name), record
    yield "tempering.state", write_ladder, partial(record_call, sequels.temper)


def record_of(path):
    return path.with_name(f"{path.name}.json")


def write_missing():
    FOLDER.mkdir(exist_ok=True)
    for path, write, record in stored_files():
        torch.manual_seed(0)
        if not path.exists():
            write(path)
        if record and not record_of(path).exists():
            record_of(path).write_text(json.dumps(record(path), separators=(",", ":")) + "\n")


if __name__ == "__main__":
    write_checkpoint(sys.argv[1]) if "RANK" in os.environ else write_missing()
