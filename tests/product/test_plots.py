import subprocess
import sys

import matplotlib
import numpy as np
import pytest
import scipy.sparse
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from rbms import tiny
from wrappers import fresh

import fastrbm
from fastrbm import plots


def picture(figure):
    return np.ma.filled(figure.axes[0].images[0].get_array(), np.nan)


def test_images_lie_in_reading_order_with_gaps_between_them():
    images = torch.rand(3, 8, 8)
    for rows in (images, images.flatten(1), scipy.sparse.coo_array(images.flatten(1).numpy())):
        grid = picture(plots.samples(rows))
        assert grid.shape == (17, 17) and np.isnan(grid[8]).all() and np.isnan(grid[9:, 9:]).all()
        assert_array_equal([grid[:8, :8], grid[:8, 9:], grid[9:, :8]], images)
    assert_array_equal(
        picture(plots.samples(images.flatten(1), shape=(4, 16), n=1)), images[0].view(4, 16)
    )


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("given", [False, True])
def test_colour_images_are_drawn_in_either_order_of_channels(channels_first, given):
    ramp = torch.linspace(0, 255, 8)
    image = torch.stack([ramp.expand(8, 8), ramp[:, None].expand(8, 8), torch.full((8, 8), 255)])
    stored = image if channels_first else image.movedim(0, -1)
    figure = plots.samples(stored.flatten(), shape=stored.shape if given else None)
    assert_allclose(picture(figure)[..., :3], image.movedim(0, -1) / 255, atol=1e-6)


def test_a_table_is_a_heat_map_of_each_columns_range_with_its_names():
    names = ["$x$ in $\\oops$", "mass", "flat"]
    figure = plots.samples([[1, 100, 7], [2, np.nan, 7], [3, 300, 7]], columns=names)
    assert_array_equal(picture(figure), [[0, 0, 0], [0.5, np.nan, 0], [1, 1, 0]])
    assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == names
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert picture(plots.samples(torch.rand(5, 64), shape=(64,))).shape == (5, 64)


@pytest.mark.parametrize(
    "kind", ["binary", "gaussian", "slab", "rnn-flow-slab", "rnn-binary", "deep"]
)
def test_filters_are_the_first_weights_in_deviations_with_the_strongest_first(kind):
    model = tiny("GaussianDBM", 4, 5) if kind == "deep" else fresh(kind, 4, 5)
    machine, deviation = model.requires_grad_(False).machine, torch.tensor([0.5, 1, 2, 4])
    weight = machine.weights[0] if kind == "deep" else machine.weight
    if "slab" in kind:
        machine.log_precision.copy_(-2 * deviation.log())
        weight = machine.weight * deviation[:, None]
    elif "binary" not in kind:
        machine.log_variance.copy_(2 * deviation.log())
        weight = weight / deviation[:, None]
    order = weight.norm(dim=0).argsort(descending=True)[:3]
    if "rnn" not in kind:
        model = fastrbm.Scaled(model, scale=3, columns=list("abcd"))
    axes = (figure := plots.filters(model, n=3)).axes[0]
    assert_allclose(picture(figure), weight.T[order], rtol=1e-5)
    assert [int(label.get_text()) for label in axes.get_yticklabels()] == order.tolist()
    assert (axes.get_xticklabels()[0].get_text() == "a") == ("rnn" not in kind)
    title = axes.get_title()
    assert ("flow" in title, "first layer" in title) == ("flow" in kind, kind == "deep")
    strongest = weight[:, order[0]].view(2, 2)
    image = picture(plots.filters(model, n=1, shape=(2, 2)))
    assert_allclose(image, strongest / strongest.abs().max(), rtol=1e-5)


def test_curves_show_validation_at_its_epochs_and_mark_the_best():
    history = fastrbm.History(loss=[3.0, 2, 1, 0], learning_rate=[0.1, 0.3, 0.2, 0.1])
    assert len(plots.history(history).axes) == 2
    history.validation, history.validation_epochs, history.best_epoch = [-5.0, -6.0], [2, 4], 2
    validation, loss, rate = plots.history(history).axes
    assert_array_equal(validation.lines[0].get_xydata(), [[2, -5], [4, -6]])
    assert_array_equal(validation.lines[1].get_xydata(), [[2, -5]])
    assert_array_equal(loss.lines[1].get_xydata(), [[1, 3], [2, 2], [3, 1], [4, 0]])
    assert_array_equal(rate.lines[1].get_ydata(), history.learning_rate)


def test_a_ladder_is_drawn_from_a_fit_or_from_a_step():
    model, sampler = tiny("RBM"), fastrbm.ParallelTempering(4)
    history = fastrbm.fit(model, torch.eye(4), epochs=2, sampler=sampler, progress=False)
    rungs, swaps, _ = plots.ladder(history).axes
    assert_array_equal([line.get_ydata() for line in rungs.lines], np.transpose(history.betas))
    assert_array_equal(swaps.collections[0].get_array(), np.transpose(history.swap_rates))
    _, info = sampler.step(model, sampler.init(model, 8), repeats=10)
    rungs, swaps = plots.ladder(info).axes
    assert_array_equal(rungs.lines[0].get_ydata(), info.betas)
    assert_array_equal([bar.get_height() for bar in swaps.patches], info.swap_rates)


@pytest.mark.parametrize("reverse", [False, True])
def test_ais_weights_show_every_chain_the_estimates_and_the_doubts(reverse):
    with pytest.warns(fastrbm.AISWarning):
        result = fastrbm.ais(tiny("RBM"), n_steps=3, n_chains=8, reverse=reverse)
    spread, shares = (figure := plots.ais_weights(result)).axes
    assert sum(bar.get_height() for bar in spread.containers[0]) == 8
    expected = [result.log_z, result.reverse_log_z][: 1 + reverse]
    assert [line.get_xdata()[0] for line in spread.lines] == expected
    weights = result.log_weights.exp()
    assert shares.lines[0].get_ydata()[1] == pytest.approx(weights.max() / weights.sum())
    assert "too few" in figure.get_suptitle()


def test_a_figure_is_saved_by_its_suffix_and_leaves_matplotlibs_settings_alone(tmp_path):
    before = dict.copy(matplotlib.rcParams)
    for name, start in (("a.png", b"\x89PNG"), ("a.PDF", b"%PDF")):
        figure = plots.samples(torch.eye(64), path=tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    assert figure.canvas.manager is None and dict.copy(matplotlib.rcParams) == before
    own = Figure()
    assert plots.filters(fastrbm.RBM(64, 2), ax=own.subfigures(1, 2)[0].subplots()) is own


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: plots.samples(torch.eye(6), shape=(2, 2)), ValueError, "4 values, not 6"),
        (lambda: plots.samples(torch.eye(8), shape=(2, 2, 2)), ValueError, "1 or 3 channels"),
        (lambda: plots.samples(torch.eye(4), shape=2), TypeError, "shape must be a tuple"),
        (lambda: plots.samples(torch.ones(0, 4)), ValueError, "rows is empty"),
        (lambda: plots.samples(torch.eye(3), columns=["a"]), ValueError, "3 names"),
        (lambda: plots.samples(torch.eye(3), path="data.npy"), ValueError, "must end in a format"),
        (lambda: plots.filters(torch.eye(3)), TypeError, "must be a fastrbm model"),
        (lambda: plots.history(fastrbm.History()), ValueError, "no epochs"),
        (lambda: plots.history([1.0]), TypeError, "what fit returned"),
        (lambda: plots.ladder(fastrbm.History()), ValueError, "ParallelTempering"),
        (lambda: plots.ladder({}), TypeError, "info from a step"),
        (lambda: plots.ais_weights(1.0), TypeError, "what fastrbm.ais returned"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_edges_load_on_first_use_and_name_the_extra_that_they_lack():
    script = """
import sys, fastrbm
for part, library in (("plots", "matplotlib"), ("sklearn", "sklearn")):
    sys.modules[library] = None
    try:
        getattr(fastrbm, part)
    except ImportError as error:
        print(error)
    del sys.modules[library]
fastrbm.plots.samples([[0, 1]])
print("matplotlib.pyplot" in sys.modules, hasattr(fastrbm, "other"))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.count("pip install '.[all]'") == 2 and output.endswith("False False\n")
