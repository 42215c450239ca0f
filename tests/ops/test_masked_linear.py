"""``masked_linear`` and its gradients against a dense mask in float64."""

import itertools
import math

import flow_oracle
import pytest
import torch
from flow_oracle import ACTIVATIONS, DEGREES, gradients, mask, random_layer
from instruction_sets import each_set
from layouts import among_junk, misaligned, transposed
from oracle import assert_identical, widened
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import fastrbm
from fastrbm import ops

THIN = [(2101, 13), (1024, 32), (7, 1101), (32, 512)]


def assert_right(tensors, options, grad=None):
    """Check the result and every gradient, to some float32 roundings of their sums' terms."""
    x, weight = exact = widened(tensors[:2])
    exact += widened(tensors[2:])
    grad = torch.randn(*x.shape[:-1], len(weight)) if grad is None else grad
    if options.get("activation") == "relu":
        # Rounding may put a sum on either side of the kink.
        sums = flow_oracle.masked_linear(*exact, **options | {"activation": None})
        grad = grad.masked_fill(sums.abs() < 1e-4, 0)
    actual = gradients(ops.masked_linear, tensors, grad, **options)
    expected = gradients(flow_oracle.masked_linear, exact, grad.double(), **options)
    sizes = gradients(
        flow_oracle.masked_linear,
        [y.abs() for y in exact],
        grad.double().abs(),
        **options | {"activation": None},
    )
    names = ["result", "x.grad", "weight.grad", "bias.grad"]
    for name, own, right, size in zip(names, actual, expected, sizes, strict=False):
        assert (own.shape, own.dtype) == (right.shape, torch.float32), name
        good = (own - right).abs() <= 2e-6 * (1 + size)
        assert good.all(), f"{name} is wrong at {(~good).nonzero()[:5].tolist()}"
    assert actual[0].is_contiguous()
    assert not actual[2][~mask(**options)].any()


@pytest.mark.parametrize(
    ("rows", "n_in", "n_out"),
    [
        (1, 1, 1),
        (1, 130, 67),
        (3, 7, 17),
        (64, 64, 128),
        (67, 129, 65),
        (261, 33, 15),
        (5, 530, 270),
    ],
)
@pytest.mark.parametrize(("kind", "strict"), [("sorted", False), ("unsorted", True)])
def test_ragged_sizes(backend, rows, n_in, n_out, kind, strict):
    assert_right(*random_layer([rows], n_in, n_out, kind, strict=strict, activation="elu"))


@pytest.mark.parametrize("rows", [1, 5, 23])
@pytest.mark.parametrize("sizes", THIN, ids=str)
@pytest.mark.parametrize("kind", ["sorted", "unsorted"])
@each_set
def test_thin_layers_whose_weights_are_not_packed(instruction_set, rows, sizes, kind):
    with fastrbm.backend("cpu", instruction_set=instruction_set):
        assert_right(*random_layer([rows], *sizes, kind, strict=rows == 5, activation="elu"))
        assert_right(*random_layer([rows], *sizes, kind))


@pytest.mark.parametrize("shape", [(0, 5, 3), (4, 0, 3), (4, 5, 0), (0, 0, 0)], ids=str)
def test_empty_sizes(backend, shape):
    assert_right(*random_layer(shape[:1], *shape[1:], activation="tanh"))


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 0)], ids=str)
def test_leading_axes_are_rows(backend, batch):
    assert_right(*random_layer(batch, 5, 7))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_with_a_bias_and_without(backend, activation):
    tensors, options = random_layer([9], 21, 35, activation=activation)
    assert_right(tensors, options)
    assert_right(tensors[:2], options)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_at_any_size_and_pass_nan_on(backend, activation):
    sizes = torch.tensor([0, 1e-20, 1e-4, 0.02, 0.3, 0.7, 5, 17, 50, 89, 110, 1e4, 1e30])
    bias = torch.cat([sizes, -sizes, torch.tensor([math.nan])])
    (x, weight, _), options = random_layer([2], 3, len(bias), activation=activation)
    actual = ops.masked_linear(x, 0 * weight, bias, **options)
    expected = ACTIVATIONS[activation](bias.double()).where(~bias.isnan(), math.nan)
    assert_close(actual.double(), expected.expand(2, -1), rtol=2e-6, atol=2e-7, equal_nan=True)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", DEGREES)
def test_each_kind_of_degrees(backend, kind, strict):
    assert_right(*random_layer([3], 131, 70, kind, strict=strict))


@pytest.mark.parametrize("side", ["in_degrees", "out_degrees"])
def test_degrees_sorted_on_one_side_only(backend, side):
    tensors, options = random_layer([3], 131, 70)
    assert_right(tensors, options | {side: options[side].flip(0)})


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("lead", [-200, -1, 0, 1, 200])
def test_diagonals_beside_the_corners_of_tiles_and_full_and_empty_masks(backend, lead, strict):
    tensors, _ = random_layer([2], 130, 130)
    degrees = torch.arange(130)
    assert_right(tensors, {"in_degrees": degrees, "out_degrees": degrees + lead, "strict": strict})


@pytest.mark.parametrize("layout", [among_junk, transposed, misaligned])
def test_any_strides(backend, layout):
    tensors, options = random_layer([19], 70, 37, activation="tanh")
    options |= {name: layout(options[name]) for name in ("in_degrees", "out_degrees")}
    assert_right(list(map(layout, tensors)), options, layout(torch.randn(19, 37)))


@pytest.mark.parametrize("axis", [0, 1])
def test_expanded_tensors(backend, axis):
    tensors, options = random_layer([19], 21, 37, activation="sigmoid")
    *tensors, grad = (
        x.narrow(min(axis, x.ndim - 1), 0, 1).expand_as(x) for x in (*tensors, torch.randn(19, 37))
    )
    assert_right(tensors, options, grad)


def test_any_subset_of_the_gradients(backend):
    tensors, options = random_layer([6], 9, 11, activation="tanh")
    grad = torch.randn(6, 11)
    _, *expected = gradients(flow_oracle.masked_linear, tensors, grad, **options)
    for needed in list(itertools.product([False, True], repeat=3))[1:]:
        leaves = [x.clone().requires_grad_(y) for x, y in zip(tensors, needed, strict=True)]
        ops.masked_linear(*leaves, **options).backward(grad)
        wanted = [x if y else None for x, y in zip(expected, needed, strict=True)]
        assert_close([x.grad for x in leaves], wanted)


@pytest.mark.parametrize("kind", ["sorted", "unsorted"])
def test_masked_weights_may_hold_anything(backend, kind):
    (x, weight, bias), options = random_layer([5], 131, 70, kind, activation="tanh")
    junk = torch.tensor([math.nan, math.inf, -3e38])[torch.randint(3, weight.shape)]
    grad, spoiled = torch.randn(5, 70), weight.where(mask(**options), junk)
    assert_identical(
        *(gradients(ops.masked_linear, [x, y, bias], grad, **options) for y in (spoiled, weight))
    )


@pytest.mark.parametrize(("kind", "strict"), [("sorted", True), ("unsorted", False)])
def test_no_output_depends_on_a_masked_input(backend, kind, strict):
    (x, weight, bias), options = random_layer([1], 67, 70, kind, strict=strict)
    before = ops.masked_linear(x.repeat(67, 1), weight, bias, **options)
    after = ops.masked_linear(x + 1e20 * torch.eye(67), weight, bias, **options)
    assert_identical((after != before).T, mask(**options))


def test_a_row_does_not_depend_on_the_others(backend):
    (x, weight, bias), options = random_layer([70], 37, 21, activation="elu")
    grad, kept = torch.randn(70, 21), torch.arange(70) % 3 == 0
    results = [
        [y[kept] for y in gradients(ops.masked_linear, [rows, weight, bias], grad, **options)[:2]]
        for rows in (x, x.where(kept[:, None], math.nan))
    ]
    assert_identical(*results)
    assert_close(ops.masked_linear(x[69], weight, bias, **options), results[0][0][-1])


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("sizes", [(200, 150), *THIN], ids=str)
@pytest.mark.parametrize("kind", ["sorted", "unsorted"])
def test_a_lone_row_has_the_gradient_that_it_has_among_others(kind, sizes, rows):
    (x, weight, bias), options = random_layer([rows], *sizes, kind)
    weight, grad = weight.where(mask(**options), math.nan), torch.randn(rows, sizes[1])
    together, alone = (
        gradients(ops.masked_linear, [x[:n], weight, bias], grad[:n], **options) for n in (rows, 1)
    )
    assert_identical([y[:1] for y in together[:2]], list(alone[:2]))


def test_degrees_that_change_in_place_are_read_anew(backend):
    tensors, options = random_layer([3], 20, 20)
    assert_right(tensors, options)
    options["out_degrees"].numpy()[:] = range(19, -1, -1)
    assert_right(tensors, options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_summed_in_float32(backend, dtype):
    tensors, options = random_layer([67], 300, 70, "unsorted", activation="tanh")
    *tensors, grad = (x.to(dtype) for x in (*tensors, torch.randn(67, 70)))
    actual = gradients(ops.masked_linear, tensors, grad, **options)
    expected = gradients(flow_oracle.masked_linear, widened(tensors), grad.double(), **options)
    for own, right in zip(actual, expected, strict=True):
        assert own.dtype == dtype
        assert (own - right).norm() < torch.finfo(dtype).eps * right.norm()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", ["sorted", "unsorted"])
def test_first_and_second_derivatives_match_differences(activation, strict, kind):
    tensors, options = random_layer([2], 5, 3, kind, strict=strict, activation=activation)
    tensors = [x.double().requires_grad_() for x in tensors]

    def layer(*tensors):
        return ops.masked_linear(*tensors, **options)

    assert gradcheck(layer, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(layer, tensors, check_fwd_over_rev=True, fast_mode=True)


def test_a_result_without_an_activation_may_be_written_to():
    (x, weight, bias), options = random_layer([2, 3], 5, 4)
    results = [
        gradients(lambda y, f=f: f(x, y, bias, **options).tanh_().sum(), [weight], None)
        for f in (ops.masked_linear, flow_oracle.masked_linear)
    ]
    assert_close(*results)


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, torch.Tensor.int, torch.Tensor.byte])
def test_degrees_may_be_lists_or_narrow_integers(convert):
    tensors, options = random_layer([2], 5, 7, "unsorted")
    converted = {name: convert(x) for name, x in options.items()}
    assert_identical(*(ops.masked_linear(*tensors, **x) for x in (converted, options)))
