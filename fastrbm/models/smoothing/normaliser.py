"""The log Z of real frames whose hidden biases keep moving, with its gradient."""

import torch
from torch import Tensor

from fastrbm.models.model import Model
from fastrbm.models.smoothing import sums
from fastrbm.modes import pool
from fastrbm.modes.grouping import hidden_of
from fastrbm.ops import _jumps
from fastrbm.views.protocol import State, View

# A frame has between these numbers of chains, and all the frames about this many. They jump and
# take this many sweeps after each move.
_LEAST_CHAINS, _MOST_CHAINS, _CHAINS, _SWEEPS = 4, 32, 2**12, 4

# They jump among this many states, which are drawn around this many frames' features.
_POOL, _KEPT = 16, 128

# This many of their states are summed over exactly.
_COMMON = 256


class Normaliser:
    """A small model is summed. In any other, persistent chains correct a sum over common states.

    That sum alone would not do, as a sampler of the gaps seeks out the biases under which it falls
    short. The chains give the gradient of the rest, which is integrated along the moves.
    """

    def __init__(self, machine: Model, visible: Tensor, generator: torch.Generator | None) -> None:
        """The chains start at ``visible``, which has a row for each frame."""
        self.machine, self.generator = machine, generator
        every = sums.every_state(machine)
        self.is_summed = every is not None
        if every is not None:
            self._sum_over(every)
        self.n_chains = min(max(_CHAINS // len(visible), _LEAST_CHAINS), _MOST_CHAINS) // 2 * 2
        self.chains: State = machine.view().start(visible.repeat(self.n_chains, 1))
        self.scouts: Tensor | None = None
        self.last: tuple[Tensor, Tensor, Tensor] | None = None  # Shifts, slope and integral

    def forget(self) -> None:
        """Let the next shifts be far from the last, and measure log Z from there."""
        self.last = None

    def __call__(self, shifts: Tensor) -> tuple[Tensor, Tensor]:
        """Return each frame's log Z, and a term whose gradient is a draw of its gradient's noise.

        ``shifts`` is ``(frames, n_hidden)``. A shift of real visibles leaves Z as it is.
        """
        if self.is_summed:
            return self._terms(shifts).logsumexp(1), 0 * shifts[:, 0]
        here = shifts.detach().double()
        means, states = self._stepped(shifts.detach())
        if self.last is None:
            self._sum_over(pool.distinct(states.flatten(0, 1))[:_COMMON])
        is_common = torch.isin(pool.keys(states), pool.keys(self.states))[..., None]
        if self.last is None:
            self.share = is_common.double().mean() ** 2
        # A chain at a common state may stand for the exact mean over those. That is unbiased too,
        # and the more chains are there, the less noise and curvature are left for the integral.
        terms = self._terms(shifts)
        others = (states - terms.detach().softmax(1) @ self.states).masked_fill(is_common, 0)
        slopes = means.lerp(others, self.share)
        slope, half = slopes.mean(0), slopes[: self.n_chains // 2].mean(0)
        before, earlier, rest = self.last or (here, slope, torch.zeros_like(here[:, 0]))
        rest = rest + ((here - before) * (slope + earlier)).sum(1) / 2
        self.last = here, slope, rest
        log_z = self.share * terms.logsumexp(1) + rest + ((shifts - here) * slope).sum(1)
        return log_z, (shifts * (half - slope)).sum(1)

    def _sum_over(self, states: Tensor) -> None:
        self.states, self.masses = states.double(), self.machine.view().log_marginal(states)

    def _terms(self, shifts: Tensor) -> Tensor:
        return torch.addmm(self.masses, shifts.double(), self.states.T)

    @torch.no_grad()
    def _stepped(self, shifts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the chains' hidden means and states, as ``(chains, frames, n_hidden)``."""
        hidden = shifts.repeat(self.n_chains, 1)
        others = (hidden.new_zeros(len(hidden), n) for n in self.machine.shift_sizes[1:])
        view: View = self.machine.shifted(hidden, *others).view()
        law, generator = view.for_jumps(), self.generator
        rows = self.chains[:1]
        odd, self.scouts = _jumps.jump(
            *law, rows, rows, self.scouts, _POOL, kept=_KEPT, generator=generator
        )
        self.chains = view.sweep(view.start_from_odd(odd, generator), _SWEEPS, generator)
        means, shape = _jumps.marginal(*law).posterior(self.chains[:1]), (-1, *shifts.shape)
        return means.view(shape), hidden_of(self.chains).double().view(shape)
