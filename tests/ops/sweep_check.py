"""Checking a sweep or a round draw by draw, against float64 and the random words of its key."""

import oracle
import torch

import fastrbm
from fastrbm import ops
from fastrbm._backends import philox


def assert_sweep(start, result, model, key, clamp=None):
    """Check each half-sweep from the state that it really read, so that no flip spreads.

    Rounding may decide a unit whose logit is within a margin of its threshold. The margin is some
    float32 roundings of the largest sum that the unit could meet.
    """
    model, result = model.double(), [x.double() for x in result]
    start = [x if y is None else y.double() for x, y in zip(result, start, strict=True)]
    clamp = clamp or [None] * len(start)
    for index, (layer, x, held) in enumerate(zip(model.layers, result, clamp, strict=True)):
        read = start if index % 2 else result
        tilt = oracle.tilt(index, read, model)
        margin = 1e-5 + 1e-6 * oracle.tilt(index, [y.abs() for y in read], model.map(torch.abs))
        words = philox.words(key, 0, index, x.shape)
        if isinstance(layer, ops.Gaussian):
            noise = philox.normals(words, torch.float64)[..., : x.shape[-1]]
            expected = layer.location + layer.variance * tilt + layer.variance.sqrt() * noise
            # Near a radius of zero, Box and Muller's transform magnifies the word's rounding.
            good = (x - expected).abs() <= layer.variance * margin + 1e-4 * layer.variance.sqrt()
        elif oracle.sides(layer):
            # The draw inverts the distribution function, which falls as the input rises.
            uniform = ((words[..., : x.shape[-1]] >> 9).double() + 0.5) / 2**23
            slack = 1e-5 * (x.abs() + 1 / (1 + tilt.abs()))
            least = oracle.rectified_share_below(layer, tilt + margin, x - slack)
            most = oracle.rectified_share_below(layer, tilt - margin, x + slack)
            good = (least <= uniform) & (uniform <= most)
        else:
            k = (words[..., : x.shape[-1]] >> 8).double()
            excess = layer.bias + tilt - torch.log((k + 0.5) / (2**24 - k))
            good = ((x == 1) & (excess > -margin)) | ((x == 0) & (excess < margin))
        if held is not None:
            good = torch.where(held, x == start[index], good)
        assert good.all(), f"layer {index} is wrong at {(~good).nonzero()[:5].tolist()}"


def checked_round(start, model, base, *, parted=0, **options):
    """Return a round of tempering, which must be the reference's in all but ``parted`` chains.

    Rounding decides a borderline unit or swap in about one row in 20,000 at a few hundred units.
    """
    result = ops.tempered_gibbs(start, *model, base=base, **options)
    with fastrbm.backend("reference"):
        exact = ops.tempered_gibbs(
            [x.double() for x in start],
            *model.double(),
            base=oracle.Model([], base).double().layers,
            **options,
        )
    assert [x.shape for x in result.state] == [x.shape for x in exact.state]
    assert all(x.is_contiguous() for x in result.state)
    close = torch.cat(result.state, -1).double().isclose(torch.cat(exact.state, -1), 1e-5, 1e-4)
    same = close.all(-1).all(0)
    assert (~same).sum() <= parted, f"chains {(~same).nonzero()[:5].tolist()} are wrong"
    for name in ("accepted", "headings", "round_trips"):
        oracle.assert_identical(getattr(result, name)[..., same], getattr(exact, name)[..., same])
    return result
