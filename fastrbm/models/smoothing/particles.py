"""A particle smoother, in which a particle is one way to fill a sequence's gaps so far.

At each frame the particles are weighed by the chance of its observed cells, resampled if their
weights are uneven, and then draw its missing cells. Once the GRU has forgotten how they differ,
what follows is independent of them, so a stretch of the sequence ends.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastrbm.models.model import Model
from fastrbm.models.smoothing import hamiltonian
from fastrbm.models.smoothing.normaliser import Normaliser
from fastrbm.models.smoothing.sums import Frame, Shifts, Sum
from fastrbm.modes.annealing import picks

# The particles may take this many multiplications a frame, and keep this many values in all. A draw
# needs only this fraction of those that a mean does.
_EFFORT, _VALUES, _FOR_A_DRAW = 2**29, 2**27, 1 / 8
_LEAST_PARTICLES, _MOST_PARTICLES = 256, 2**15

# The GRU has forgotten once its states are this near. Resampling hides what it remembers, so this
# many further states read the particles' frames, and are never resampled.
_FORGOTTEN, _PROBES = 1e-3, 16

# Resampling leaves ever fewer particles of an earlier frame. Below the first share of them its mean
# moves only by what is beyond so many standard errors, and below the second it is thin.
_AMPLE, _SIGNIFICANT, _THIN = 1 / 8, 1.5, 1 / 16

# One sharp frame can thin it before the next have had their say. So it is final only after this
# many further resamplings, or with fewer particles than this.
_LAST_UPDATES, _FEWEST = 4, 16

# Real cells then go on by their gradients, in chains with this many multiplications a step.
_CHAIN_EFFORT, _LEAST_CHAINS, _MOST_CHAINS = 2**25, 16, 256


@dataclass
class _Gap:
    """The missing cells of a frame."""

    time: int
    values: Tensor  # (particles, cells), as they were drawn
    mean: Tensor
    variance: Tensor
    ancestors: Tensor  # The row of each living particle, until the mean is final
    kept: Tensor | None = None  # Some draws from when it became thin, or last moved
    left: int = _LAST_UPDATES + 1  # It is final at 0.

    def update(self, weights: Tensor, drawn: Tensor) -> None:
        shares = torch.zeros_like(weights).index_add_(0, self.ancestors, weights)
        (mean, variance), n = _moments(self.values, shares), 1 / (shares @ shares).item()
        if n >= _AMPLE * len(weights):
            self.mean, self.variance = mean, variance
            return
        # The test of Lepski, with the garrote's shrinkage. Few particles understate their variance,
        # so the earlier one counts as one more.
        change, noise = mean - self.mean, _SIGNIFICANT**2 * (variance + self.variance / n) / n
        self.mean = self.mean + (change - noise / change).where(change**2 > noise, 0)
        if n < _THIN * len(weights):
            if self.kept is None or (change**2 / noise).nanmean() > 1:
                self.kept = self.values[self.ancestors[drawn]]
            self.left = (self.left - 1) * (n >= _FEWEST)


def _moments(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    mean = weights @ values.double()
    return mean, weights @ (values - mean).square()


@dataclass
class _Stretch:
    """What the particles have done since the GRU last forgot."""

    log_weights: Tensor
    gaps: list[_Gap] = field(default_factory=list)
    parents: dict[int, Tensor] = field(default_factory=dict)  # By the time of the resampling

    def resample(self, time: int, generator: torch.Generator | None) -> Tensor:
        """Bring the means up to date, and return each new particle's parent."""
        weights = self.log_weights.softmax(0)
        parents = self.parents[time] = picks(weights, len(weights), generator)
        for gap in self.gaps:
            if gap.left:
                gap.update(weights, parents[:_MOST_CHAINS])
                gap.ancestors = gap.ancestors[parents if gap.left else parents[:0]]
        self.log_weights.zero_()
        return parents

    def joined(self) -> Tensor:
        """Return draws of each frame's missing cells, from before they had too few particles."""
        parts = (
            x.values[x.ancestors[:_MOST_CHAINS]] if x.kept is None else x.kept for x in self.gaps
        )
        return torch.cat([*parts], 1)

    def paths(self, n: int) -> Tensor:
        """Return all the missing cells of ``n`` particles, which have just been resampled."""
        rows, times, parts = torch.arange(n, device=self.log_weights.device), [*self.parents], []
        for gap in reversed(self.gaps):
            while times and times[-1] > gap.time:
                rows = self.parents[times.pop()][rows]
            parts.append(gap.values[rows])
        return torch.cat(parts[::-1], 1)


@dataclass(frozen=True)
class Smoother:
    base: Model  # It remembers its landmarks.
    states: Callable[[Tensor, Tensor], Tensor]  # From frames and a first state, as the GRU's
    read_out: Callable[[Tensor], Shifts]
    cost: int  # The multiplications of a particle in a frame
    sample: bool
    steps: int
    generator: torch.Generator | None

    def filled(self, frames: Tensor, observed: Tensor, state: Tensor) -> Tensor:
        """Return one ``(time, n_visible)`` sequence with its means or a draw in the gaps."""
        frames, time = frames.clone(), 0
        n = _EFFORT // self.cost
        n = min(n, _MOST_PARTICLES, _VALUES // (int((~observed).sum()) + 2 * len(frames)))
        n = max(int(n * (_FOR_A_DRAW if self.sample else 1)), _LEAST_PARTICLES)
        for gappy in (~observed).any(1).nonzero()[:, 0].tolist():
            if gappy >= time:
                state, time = self.states(frames[None, time:gappy], state)[:, -1], gappy
                stretch, length = self._filtered(frames[time:], observed[time:], state, n)
                part = slice(time, time + length)
                cells = self._cells(stretch, frames[part], observed[part], state)
                frames[part] = frames[part].masked_scatter(~observed[part], cells.to(frames))
                state, time = self.states(frames[None, part], state)[:, -1], part.stop
        return frames

    def _filtered(
        self, frames: Tensor, observed: Tensor, state: Tensor, n: int
    ) -> tuple[_Stretch, int]:
        """Follow ``n`` particles until the GRU forgets, and return how many frames that took."""
        stretch, generator = _Stretch(frames.new_zeros(n, dtype=torch.float64)), self.generator
        states, everyone = state.expand(n + _PROBES, -1), torch.arange(n, device=frames.device)
        for time, n_seen in enumerate(observed.sum(1).tolist()):
            shifts, visible, seen = self.read_out(states[:n]), frames[time], observed[time]
            frame = Frame(self.base, visible, torch.zeros_like(seen))
            total, terms = self._terms(frame, shifts, is_alike=time == 0)
            if n_seen:
                stretch.log_weights -= terms.logsumexp(1)
            if n_seen == len(seen):
                stretch.log_weights -= self.base.shifted(*shifts).free_energy(visible)
            elif n_seen:
                frame = Frame(self.base, visible, seen)
                total, terms = self._terms(frame, shifts, is_alike=time == 0)
                stretch.log_weights += terms.logsumexp(1)

            weights = stretch.log_weights.softmax(0)
            if not (unevenness := n * (weights @ weights).item()) < torch.inf:
                raise ValueError("x has a frame so far from the model's that it has no likelihood.")
            if unevenness > 2:
                parents = stretch.resample(time, generator)
                states = torch.cat([states[parents], states[n:]])
                shifts, terms = [x[parents] for x in shifts], terms[parents]
            visible = visible.expand(n, -1)
            if n_seen < len(seen):
                visible = visible.where(seen, frame.draw(shifts, total.points, terms, generator))
                moments = _moments(visible[:, ~seen], stretch.log_weights.softmax(0))
                stretch.gaps.append(_Gap(time, visible[:, ~seen], *moments, everyone))
            states = self.states(torch.cat([visible, visible[:_PROBES]])[:, None], states)[:, 1]
            if (states - states[0]).abs().max() < _FORGOTTEN:
                break
        stretch.resample(time + 1, generator)
        return stretch, time + 1

    def _terms(self, frame: Frame, shifts: Shifts, *, is_alike: bool) -> tuple[Sum, Tensor]:
        """Return a sum, and the logs of its terms as ``(particles, points)``."""
        some = [x[:1] for x in shifts] if is_alike else shifts
        total = frame.sum(some, (self.steps + 1) // 2, self.generator)
        terms = frame.log_masses(some, total.points) + total.log_weights
        return total, terms.expand(len(shifts[0]), -1)

    def _cells(self, stretch: _Stretch, frames: Tensor, observed: Tensor, state: Tensor) -> Tensor:
        """Return the values of a stretch's missing cells, in order."""
        gaps = stretch.gaps
        if self.base.binary or all(x.kept is None for x in gaps):
            means = torch.cat([x.mean for x in gaps])
            return stretch.paths(1)[0] if self.sample else means
        if self.sample:
            starts = stretch.paths(_LEAST_CHAINS)
        else:
            # Whole paths share their early frames, and so would lose the modes of those.
            n = _CHAIN_EFFORT // (self.cost * len(frames))
            starts = stretch.joined()[: max(n, _LEAST_CHAINS)]
        spread = torch.cat([x.variance for x in gaps]).sqrt()
        ends, means = self._moved(starts, spread, frames, observed, state)
        return ends[0] if self.sample else means

    def _moved(
        self, cells: Tensor, spread: Tensor, frames: Tensor, observed: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run chains over all the missing cells of real frames, and return their ends and mean."""

        def filled(cells: Tensor) -> Tensor:
            return frames.expand(len(cells), -1, -1).masked_scatter(~observed, cells.to(frames))

        def energy(cells: Tensor) -> tuple[Tensor, Tensor]:
            x = filled(cells)
            shifts = self.read_out(self.states(x[:, :-1], state.expand(len(x), -1)).flatten(0, 1))
            log_z, noise = normaliser(shifts[0])
            terms = self.base.shifted(*shifts).free_energy(x.flatten(0, 1)) + log_z
            return terms.view(len(x), -1).sum(1), noise

        rows = self.base.encoded_rows("x", filled(cells))
        normaliser = Normaliser(self.base.machine, rows, self.generator)
        return hamiltonian.run(energy, normaliser.forget, cells, spread, self.steps, self.generator)
