"""Files that earlier releases wrote must open, and training must go on from them as it did then.

Random streams may change, so a sequel is held to the spread of the writer's own over many seeds.
"""

import json
from pathlib import Path

import pytest
import torch
from stored import sequels, write
from torch.testing import assert_close

import fastrbm
from fastrbm.storage import files
from fastrbm.training import balance, migration, recipes

STORED = Path(write.__file__).parent

# A measure may miss the writer's mean by this many of its spreads, plus a share of its size. The
# share lets the details of a step change, and is far less than any loss of state brings.
SPREADS, SHARE_OF_A_MOVE, SHARE_OF_A_VALUE = 6, 0.1, 0.02


def each(pattern):
    paths = sorted(x for x in STORED.glob(f"v*/{pattern}") if x.suffix != ".json")
    return pytest.mark.parametrize("file", paths, ids=lambda x: x.name)


def name_of(file):
    return file.name.partition(".")[0]


def record_of(file):
    return json.loads(write.record_of(file).read_text())


def assert_like(found, recorded, share):
    for name, record in recorded.items():
        mean = torch.tensor(record["mean"]).double()
        miss = (torch.as_tensor(found[name]).flatten() - mean).norm()
        allowed = SPREADS * record["spread"] + share * mean.norm() + 1e-6
        assert miss <= allowed, f"{name} is {found[name]}, and was about {mean}"


def test_this_format_version_has_every_file():
    assert [path for path, *_ in write.stored_files() if not path.exists()] == []


@each("*.safetensors")
def test_models_give_their_stored_results(file):
    model, results = fastrbm.load(file), fastrbm.load_metadata(file)
    x = torch.tensor(results.pop("x"))
    for method, expected in results.items():
        assert_close(
            getattr(model, method)(x).float(), torch.tensor(expected), atol=1e-4, rtol=1e-4
        )


@each("*.model")
def test_fitted_models_keep_their_modes(file):
    modes = write.machine_of(fastrbm.load(file)).modes
    assert modes.tolist() == fastrbm.load_metadata(file)["modes"]


def test_masked_drelu_units_keep_their_meaning():
    model, known = (
        x(STORED / "v2/fitted-drelu.model") for x in (fastrbm.load, fastrbm.load_metadata)
    )
    assert model.free_energy(known["x"]).tolist() == pytest.approx(known["free_energy"], abs=1e-5)


def test_a_trajectory_has_its_rungs_and_their_log_z():
    trajectory = fastrbm.load(STORED / "v1" / "categorical.trajectory")
    exact = [*map(fastrbm.exact_log_z, trajectory.models)]
    assert trajectory.log_z == pytest.approx(exact, abs=0.2) and abs(exact[-1] - exact[0]) > 0.2


@each("*.checkpoint*")
def test_a_run_goes_on_from_its_checkpoint_as_it_did(file, tmp_path, monkeypatch):
    if file.parent.name == "v1":
        # Its writer moved the offsets in one step of eight, which these runs hardly reach.
        monkeypatch.setattr(recipes, "_PACE", 0.0)
        monkeypatch.setattr(balance, "after_run", lambda *_: None)  # Nor did it end with this.
    record = record_of(file)
    curves, moves = sequels.resume(name_of(file), file, tmp_path)
    kept = record["kept"]
    assert {name: curves[name][: len(x)] for name, x in kept.items()} == kept
    assert {name: len(curves[name]) for name in kept} == record["lengths"]
    assert curves["seconds"] == sorted(curves["seconds"])
    following = {name: curves[name][len(kept[name])] for name in record["next"]}
    assert_like(following, record["next"], SHARE_OF_A_VALUE)
    assert_like(moves, record["moves"], SHARE_OF_A_MOVE)
    assert [x.name for x in tmp_path.iterdir()] == [f"{name_of(file)}.checkpoint"]


@each("*.pickle")
def test_a_pickled_transformer_answers_as_it_did(file):
    transformer, record = sequels.unpickled(file), record_of(file)
    for method, answer in sequels.answers(transformer, name_of(file)).items():
        assert_close(torch.tensor(answer).float(), torch.tensor(record["answers"][method]))
    if record["history"]:
        curves = sequels.curves(transformer.history_)
        assert {name: curves[name] for name in record["history"]} == record["history"]


@each("*.partial_fit.pickle")
def test_a_pickled_stream_keeps_its_optimiser(file):
    moves = sequels.stream_on(sequels.unpickled(file), name_of(file))
    assert_like(moves, record_of(file)["moves"], SHARE_OF_A_MOVE)


@each("*.fit.pickle")
def test_a_transformer_that_was_pickled_after_fit_starts_a_stream(file, monkeypatch):
    """Adam's first step has the signs of a noisy gradient, so only its length is compared."""
    monkeypatch.setattr(balance, "balance", lambda *_: None)  # It would hide that step.
    moves = sequels.stream_on(sequels.unpickled(file), name_of(file))
    length = torch.cat([x.flatten() for x in moves.values()]).norm()
    numbers = [y for x in record_of(file)["moves"].values() for y in (x["spread"], *x["mean"])]
    assert 1 / 3 < length / torch.tensor(numbers).norm() < 3


@each("*.loss")
def test_a_loss_goes_on_with_the_chains_in_its_state_dict(file):
    assert_like(sequels.call_loss(name_of(file), file), record_of(file), SHARE_OF_A_VALUE)


@each("tempering.state")
def test_tempering_goes_on_with_its_chains_and_its_ladder(file):
    assert_like(sequels.temper(file), record_of(file), SHARE_OF_A_VALUE)


@pytest.mark.parametrize("frozen", ["base.weight", "flow"])
def test_version_1_is_migrated_whole_even_if_a_callback_had_frozen_parameters(frozen):
    model, state, _ = files.read(STORED / "v1" / "clockwork-flow-gaussian.checkpoint")
    norms = state["steps"]["networks"]["norms"]
    for name, x in model.named_parameters():
        x.requires_grad_(not name.startswith(frozen))
    new = migration.from_version_1(state, model)["optimiser"]
    shapes = {name: x["exp_avg"].shape for name, x in new["moments"].items()}
    assert shapes == {name: x.shape for name, x in model.named_parameters()}
    assert new["norms"] == norms and min(norms) > 0
