"""The step of `balance` for a `Recurrent` model, in which each frame has a law of its own.

The frames' shares are right in the long run only if they are right after every kind of past. So the
shift of the hidden biases is a linear function of the GRU's state, and goes into the readout too.
That is a logistic regression, on a sample of the frames that all sum over one pool of states.
"""

from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrbm._backends.jumps import SCOUTS
from fastrbm._ranks import seeded
from fastrbm._sequences import as_sequences
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.models.smoothing.sums import Frame, Sum
from fastrbm.modes.pool import Proposal, distinct
from fastrbm.ops import _jumps
from fastrbm.training import drift, tilts
from fastrbm.training.batches import Batches

# The sample has about this many frames, and besides them this many that begin a sequence.
_FRAMES, _FIRST_FRAMES = 4096, 1024

# States are drawn around this many frames. A first look is at those alone, with as many draws.
_CENTRES = 256

# A frame's sum must be as good as this many independent samples, at first and in the end.
_FIRST_SAMPLES, _SAMPLES = 5, 30

# Ever more directions of the hidden units, and inputs: a constant, whether the frame has a past,
# and principal components of the GRU's state. A step is taken if it gains more than chance would.
_STAGES = (2, 1), (4, 1), (16, 1), (2, 2), (2, 4), (4, 6), (8, 10)

# The prior's standard deviation, in nats, of what an input adds along a direction.
_PRIOR = 3.0

# The shares of generated sequences may cost this many nats a frame.
_MOST_LOSS = 0.03

# As in `balance`, scouts climb this often in each of at most this many rounds.
_CLIMBS, _ROUNDS = 8, 5


class _Frames(NamedTuple):
    rows: Tensor  # As the machine sees them
    states: Tensor  # The GRU's
    weights: Tensor  # In the regression
    masses: Tensor  # In a mean over all the frames


@torch.no_grad()
def balance(model: Recurrent, batches: Batches, draws: int, *, is_clustered: bool) -> None:
    """Change the hidden biases and their readout, if that is sure to raise the likelihood."""
    bias, readout, ranks = cast(Tensor, model.machine.hidden_bias), model.readout, batches.ranks
    if not (bias.requires_grad and bias.is_leaf):
        return
    own = [torch.cat(x).cpu() for x in zip(*_sampled(model, batches), strict=True)]
    parts = ranks.gather(own)[: 1 if batches.shared else None]
    frames = _Frames(*(torch.cat(x).to(bias.device) for x in zip(*parts, strict=True)))
    if len(frames.rows) > 1 and frames.rows.isfinite().all():
        length = batches.survey.n_rows / batches.survey.n_items if is_clustered else 1
        change = ranks.first(lambda: _change(model, frames, draws, length)).to(bias)
        bias += change[0]
        readout.weight[: len(bias)] += (change[1:] / model.shift_scale[: len(bias)]).T


def _sampled(model: Recurrent, batches: Batches) -> Iterator[_Frames]:
    """Yield frames that are drawn by their sequences' weights, with what is left of those."""
    source, survey, generator, done = (
        batches.source,
        batches.survey,
        torch.Generator().manual_seed(0),
        0,
    )
    for piece in source.pieces():
        sequences = as_sequences("data", [*piece], None, model.n_visible).to(batches.like)
        sequences = sequences._replace(frames=batches.prepared(sequences.frames))
        weights = torch.ones(sequences.present.shape, dtype=torch.float64, device="cpu")
        if source.weights is not None:
            weights *= source.weights[done : done + len(piece), None] / source.weights.mean()
        weights *= batches.importance
        rates = torch.full_like(weights, _FRAMES / survey.n_rows)
        rates[:, :1] += _FIRST_FRAMES / survey.n_items
        chances, done = weights * rates, done + len(piece)
        is_drawn = torch.rand(weights.shape, generator=generator, device="cpu") < chances
        kept = is_drawn.to(batches.like.device) & sequences.present
        rows, masses = sequences.frames[kept], weights / chances.clamp(max=1)
        yield _Frames(
            model.base.reduce(rows).rows if len(rows) else rows,
            model.states(sequences.frames, precise=False)[:, :-1][kept],
            *(x.to(kept.device)[kept] for x in (masses * rates.clamp(max=1), masses)),
        )


def _change(model: Recurrent, frames: _Frames, draws: int, length: float) -> Tensor:
    """Return what to add to the hidden biases, and below that for each unit of the GRU.

    The shares are also set for generated sequences of ``length``.
    """
    generator = seeded(0, frames.rows.device)
    order = torch.randperm(len(frames.rows), generator=generator, device=generator.device)
    rows, states, weights, masses = (x[order] for x in frames)
    shares, machine = weights / weights.sum(), model.machine.snapshot()
    first, *others = model.read_out(states)
    maps = _input_maps(states.double())
    is_free = model.readout.weight.requires_grad and model.readout.weight.is_leaf
    inputs = pad(states.double(), (1, 0), value=1) @ maps
    targets = _jumps.marginal(*machine.shifted(first, *others).view().for_jumps()).posterior([rows])
    axes, total = tilts.axes_of(targets), inputs.new_zeros(inputs.shape[1], model.n_hidden)
    few = [x[:_CENTRES] for x in (first, *others)]
    centres, scouts = targets[:_CENTRES], None
    if (
        not axes.numel()
        or not _Sums.drawn(machine, few, centres, _CENTRES, generator).noise < 1 / _FIRST_SAMPLES
    ):
        return maps @ total

    for left in reversed(range(_ROUNDS)):
        shifts = [first + (inputs @ total).to(first), *others]
        law, chains = (
            machine.shifted(*(x[:_CENTRES] for x in shifts)).view().for_jumps(),
            [rows[:_CENTRES]],
        )
        for _ in range(_CLIMBS):
            _, scouts = _jumps.jump(
                *law, chains, chains, scouts, 1, kept=_CENTRES, generator=generator
            )
        centres = torch.cat([centres, cast(Tensor, scouts)[:SCOUTS]])
        sums, before = _Sums.drawn(machine, shifts, centres, draws, generator), total.clone()
        for n_axes, n_inputs in _STAGES if left else ():
            some, used = axes[:, -n_axes:], inputs[:, : n_inputs if is_free else 1]
            ridge = torch.full_like(used[0], (shares @ shares).item() / _PRIOR**2)
            ridge[0] = 0
            step = tilts.solved(
                sums.log_weights, sums.states @ some, targets @ some, used, shares, ridge
            )
            moved, gains = sums.shifted(used @ step @ some.T, targets)
            if shares @ gains > step.numel() * (shares @ shares + moved.noise):
                total[: len(step)] += step @ some.T
                sums = moved
        if torch.equal(total, before):
            break
    if not sums.noise < 1 / _SAMPLES:
        return maps @ (0 * total)
    undone, losses = sums.shifted(-inputs @ total, targets)
    if not shares @ losses < 0:
        sums, total = undone, 0 * total
    change = maps @ total

    def read_out(states: Tensor) -> list[Tensor]:
        hidden, *others = model.read_out(states)
        return [hidden + (change[0] + states.double() @ change[1:]).to(hidden), *others]

    pool, masses = Sum(sums.states, -sums.log_chances), masses / masses.sum()
    shift = drift.correction(model, read_out, pool, rows, targets, masses, length, generator)
    if shares @ sums.shifted(shift[None], targets)[1] > -_MOST_LOSS:
        change[0] += shift
    return change


def _input_maps(states: Tensor) -> Tensor:
    """Return as columns the linear maps from a 1 and the GRU's state to each input."""
    # The state is zero before the first frame, so this map is 0 there, and about 1 elsewhere.
    squares = states.T @ states / len(states)
    past = torch.linalg.solve(squares + 1e-4 * torch.eye(len(squares)).to(squares), states.mean(0))
    maps = torch.cat([past[:, None], tilts.axes_of(states).flip(1)], 1)
    maps = maps / (states @ maps).std(0).clamp(min=0.03)
    constant = pad(-states.mean(0) @ maps, (1, 0), value=1)
    return torch.cat([constant[None], pad(maps, (1, 0))])


class _Sums(NamedTuple):
    """As a `Pool`, with a row of normalised log-weights for each frame."""

    states: Tensor
    log_weights: Tensor
    log_chances: Tensor

    @classmethod
    def drawn(
        cls,
        machine: Model,
        shifts: list[Tensor],
        centres: Tensor,
        n: int,
        generator: torch.Generator,
    ) -> "_Sums":
        proposal = Proposal(_jumps.marginal(*machine.view().for_jumps()), centres, n)
        states = distinct(proposal.draw(n, generator))
        blank, log_chances = shifts[0].new_zeros(machine.n_visible), proposal.log_chances(states, n)
        terms = Frame(machine, blank, blank.bool()).log_masses(shifts, states) - log_chances
        return cls(states, terms.log_softmax(1), log_chances)

    @property
    def noise(self) -> float:
        """The mean relative variance of a frame's sum."""
        return ((2 * self.log_weights).exp() @ -self.log_chances.expm1()).mean().item()

    def shifted(self, shifts: Tensor, targets: Tensor) -> tuple["_Sums", Tensor]:
        """Return those under these shifts, and EM's bound on what each frame gains."""
        logits = self.log_weights + shifts @ self.states.T
        gains = (shifts * targets).sum(1) - logits.logsumexp(1)
        return self._replace(log_weights=logits.log_softmax(1)), gains
