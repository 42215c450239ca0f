"""Which data a large model takes jumps on."""

import pytest
import torch

import fastrbm
from fastrbm._domains import BINARY, REAL
from fastrbm.training import clusters, jumps


def prototypes(shares, width, flips, n=512):
    labels = torch.multinomial(torch.tensor(shares), n, True)
    return ((torch.rand(len(shares), width) < 0.5)[labels] ^ (torch.rand(n, width) < flips)).float()


def blobs(spread, width):
    return (spread * torch.randn(3, width))[torch.randint(3, (512,))] + torch.randn(512, width)


@pytest.mark.parametrize(
    ("make", "domain", "expected"),
    [
        (lambda: prototypes([0.5, 0.3, 0.2], 2000, 0.4), BINARY, True),
        (lambda: prototypes([0.97, 0.03], 300, 0.1), BINARY, True),
        (lambda: prototypes([1.0] * 50, 300, 0.1), BINARY, True),
        (lambda: blobs(0.5, 300), REAL, True),
        (lambda: 8 * torch.randint(4, (512, 1)) + torch.randn(512, 1), REAL, True),
        (lambda: prototypes([1.0], 300, 0.1), BINARY, False),
        (lambda: blobs(0, 300), REAL, False),
        (lambda: torch.randn(512, 3) @ torch.randn(3, 100), REAL, False),
        (lambda: torch.ones(512, 30), REAL, False),
        (lambda: torch.eye(2), BINARY, False),
    ],
    ids=[
        "loose",
        "rare",
        "many",
        "real",
        "hidden gaps",
        "one",
        "noise",
        "low rank",
        "constant",
        "two rows",
    ],
)
def test_clusters_are_told_from_other_data(make, domain, expected):
    torch.manual_seed(0)
    assert clusters.is_clustered(make(), domain) == expected


@pytest.mark.parametrize(
    ("build", "tempered"),
    [
        (lambda: fastrbm.GaussianDBM([300, 900, 4]), False),
        (lambda: fastrbm.GaussianRBM(300, 900), True),
        (lambda: fastrbm.SpikeSlabRBM(300, 20), False),
    ],
    ids=["deep", "tempered", "slab"],
)
def test_any_large_model_jumps_on_clusters_alone(build, tempered):
    torch.manual_seed(0)
    view = build().view()
    assert jumps.are_worthwhile(view, blobs(1, 300), tempered=tempered)
    assert not jumps.are_worthwhile(view, blobs(0, 300), tempered=tempered)
