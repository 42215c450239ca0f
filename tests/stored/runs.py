"""The calls of `fit` that the stored checkpoints belong to. A stored one's call must not change."""

from dataclasses import dataclass, field
from typing import Any

import every_model
import torch
from torch.utils.data import DataLoader, Dataset

import fastrbm
from fastrbm import Gibbs, ParallelTempering, TrajectoryTempering

OTHERS = {
    "made": lambda: fastrbm.MADE(3, [4], order=[2, 0, 1]),
    "spin": lambda: fastrbm.SpinRBM(3, 2),
    "deep-spin": lambda: fastrbm.SpinDBM([3, 3, 2]),
    "categorical": lambda: fastrbm.CategoricalRBM(3, 2, n_categories=4),
    "deep-categorical": lambda: fastrbm.CategoricalDBM([3, 3, 2], n_categories=4),
}
VARIANTS = {
    "fixed-gaussian": lambda: fastrbm.GaussianRBM(3, 2, learn_variance=False),
    "masked-drelu": lambda: fastrbm.RBM(3, 2, hidden_units="drelu", mask=[[1, 1], [0, 1], [1, 0]]),
}


def build(kind):
    return (OTHERS | VARIANTS).get(kind, lambda: every_model.build(kind))()


def rows_for(kind, n=24):
    """Return correlated columns that owe nothing to a random stream."""
    places = torch.arange(3 * n).view(n, 3)
    levels = (places.square() % 13 + 2 * (places[:, :1].square() % 11)) / 32
    if "categorical" in kind:
        return (3.9 * levels).long()
    if "binary" in kind or "spin" in kind:
        rows = (levels > 0.4).float()
        rows = 2 * rows - 1 if "spin" in kind else rows
    else:
        rows = (levels - 0.25) * torch.tensor([4, 2, 8])
    return 100 + rows * (2 + torch.arange(3)) if "scaled" in kind else rows


class Clockwork:
    """A user's own sampler. It draws nothing, so a run under it shows small losses of state."""

    def init(self, model, n_chains, *, data=None, generator=None):
        sizes = getattr(model, "sizes", [3])
        return tuple((torch.arange(n_chains * n).view(-1, n) % 5 < 1).float() for n in sizes)

    def step(self, model, state, *, repeats=1, generator=None):
        return tuple(torch.cat([x[1:], 1 - x[:1]]) for x in state), None

    def visible(self, state):
        return state[0]

    def joint(self, state):
        return state


@torch.no_grad()
def set_trap(model, lure=0.5):
    """Give a binary model two modes that chains cannot cross, or with a large lure only all ones.

    Chains that were lured then differ for good from any that start afresh.
    """
    weights, biases = ([x for x in model.parameters() if x.ndim == n] for n in (2, 1))
    sizes = [0, *map(len, biases), 0]
    for weight in weights:
        weight.fill_(16)
    for i, bias in enumerate(biases):
        bias.fill_(lure - 8 * (sizes[i] + sizes[i + 2]))


class Interrupted(Exception):
    pass


class Rows(Dataset):
    """It fails after ``reads`` rows, unless that is None."""

    def __init__(self, rows, reads):
        self.rows, self.reads = rows, reads

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if self.reads == 0:
            raise Interrupted
        self.reads = self.reads and self.reads - 1
        return self.rows[index]


@dataclass
class Run:
    """By default an epoch is one step on all the rows, so a callback sees each step."""

    kind: str
    options: dict[str, Any] = field(default_factory=dict)
    stop: int | None = 6  # The epochs before the checkpoint
    reads: int | None = None  # Or the rows that a Dataset gives before it fails
    loader: bool = False
    dtype: torch.dtype = torch.float32
    frozen: tuple[str, ...] = ()
    trapped: bool = False
    ranks: int = 1
    file: str = "{}.checkpoint"

    def data(self):
        return rows_for(self.kind)

    def fit(self, path, callback, *, failing=False, **options):
        model, data = build(self.kind).to(self.dtype), self.data()
        for name in self.frozen:
            model.get_parameter(name).requires_grad_(False)
        data = data.view(8, 3, 3) if "rnn" in self.kind else data
        options |= {"epochs": 10, "batch_size": 24, "progress": False} | self.options
        if options.get("validation") is True:
            options["validation"] = data
        if self.reads is not None:
            data = Rows(data, self.reads if failing else None)
        if self.loader:
            data = DataLoader(data, 8, shuffle=True)
        return model, fastrbm.fit(model, data, checkpoint=path, callbacks=[callback], **options)


class ShortRun(Run):
    """Three epochs of two steps on bits, with validation."""

    def __init__(self, kind, **options):
        options |= {"epochs": 3, "batch_size": 12, "validation": True, "patience": 3}
        super().__init__(kind, options, stop=1)

    def data(self):
        return (torch.arange(72.0).square() % 7 < 2).float().view(24, 3)


_SHORT = [
    ShortRun("binary", sampler=ParallelTempering(3), n_chains=4),
    ShortRun("deep-gaussian", n_chains=4, gradient="enhanced", adaptive_rate=True),
    ShortRun("flow-gaussian", n_chains=4),
    ShortRun("rnn-slab"),
    ShortRun("categorical", sampler=TrajectoryTempering(), n_chains=16),
]
_CLOCKWORK = {"sampler": Clockwork(), "n_chains": 16}
_LADDER = {"sampler": ParallelTempering(4, steps=20), "n_chains": 32}
_THIRDS = {"batch_size": 8, "epochs": 4}


def _worsening(model):
    return -model.weight.abs().sum().item()


RUNS = {
    **{run.kind: run for run in _SHORT},
    **{f"default-{kind}": Run(kind) for kind in [*every_model.KINDS, *OTHERS] if kind != "made"},
    **{
        f"clockwork-{kind}": Run(kind, _CLOCKWORK)
        for kind in ("binary", "gaussian", "slab", "deep-binary", "flow-gaussian")
    },
    **{
        f"gradient-{name}": Run("gaussian", {"gradient": name, **_CLOCKWORK})
        for name in ("whitened", "plain", "enhanced")
    },
    "adaptive-rate": Run("binary", {"adaptive_rate": True, "learning_rate": 20.0, **_CLOCKWORK}),
    "contrastive-divergence": Run("binary", {"sampler": Gibbs(1), "persistent": False}),
    "tempered-gaussian": Run("gaussian", _LADDER),
    "tempered-slab": Run("slab", _LADDER),
    "tempered-deep-binary": Run("deep-binary", _LADDER),
    "moved-ladder": Run(
        "binary", {"sampler": ParallelTempering(4, steps=100, damping=0.5)}, trapped=True
    ),
    "trajectory-binary": Run("binary", {"sampler": TrajectoryTempering(), "n_chains": 64}),
    "trapped-plain": Run("binary", {"reweight": False, "jump": False}, trapped=True),
    "trapped-reweighted": Run("binary", {"jump": False}, trapped=True),
    "trapped-deep": Run("deep-binary", {"jump": False}, trapped=True),
    "trapped-tempered": Run(
        "binary", {"sampler": ParallelTempering(betas=[0.8, 0.9, 1]), "jump": False}, trapped=True
    ),
    "frozen-bias": Run("binary", _CLOCKWORK, frozen=("visible_bias",)),
    "frozen-machine": Run(
        "rnn-binary", frozen=("base.weight", "base.visible_bias", "base.hidden_bias")
    ),
    "fixed-variance": Run("fixed-gaussian"),
    "weight-decay": Run("binary", {"weight_decay": 0.5, **_CLOCKWORK}),
    "sample-weights": Run("binary", {"sample_weight": torch.arange(24) % 3}),
    "float64": Run("gaussian", dtype=torch.float64),
    "patience": Run("binary", {"validation": _worsening, "patience": 7, **_CLOCKWORK}),
    "loader": Run("gaussian", _THIRDS, stop=None, reads=88, loader=True),
    "mid-epoch": Run("gaussian", _THIRDS | _CLOCKWORK, stop=None, reads=88),
    "step-0": Run("gaussian", stop=None, reads=24),
    "pretraining": Run("deep-gaussian", stop=None, reads=192, file="{}.checkpoint.layer0"),
    "finished": Run("binary", stop=None),
    "two-ranks": Run("gaussian", ranks=2),
}
