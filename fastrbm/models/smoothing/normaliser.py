"""The log Z of real frames whose hidden biases keep moving, with its gradient."""

import torch
from torch import Tensor

from fastrbm.models.model import Model
from fastrbm.models.smoothing import sums
from fastrbm.ops import _jumps
from fastrbm.views.protocol import State, View

# The noise of a frame's chains heats a sampler of the gaps. So it has between these numbers,
# and all the frames about this many. They jump and take this many sweeps after each move.
_LEAST_CHAINS, _MOST_CHAINS, _CHAINS, _SWEEPS = 4, 32, 2**12, 4

# They jump among this many states, which are drawn around this many frames' features.
_POOL, _KEPT = 16, 128


class Normaliser:
    """A small model is summed. In any other, persistent chains give the gradient.

    A fixed set of states would not do, as a sampler of the gaps seeks out the biases under which
    their sum falls short. The gradient's integral along the moves stands for log Z.
    """

    def __init__(self, machine: Model, visible: Tensor, generator: torch.Generator | None) -> None:
        """The chains start at ``visible``, which has a row for each frame."""
        self.machine, self.generator = machine, generator
        self.states = sums.every_state(machine)
        self.n_chains = min(max(_CHAINS // len(visible), _LEAST_CHAINS), _MOST_CHAINS)
        self.chains: State = machine.view().start(visible.repeat(self.n_chains, 1))
        self.scouts: Tensor | None = None
        self.last: tuple[Tensor, Tensor, Tensor] | None = None  # The shifts, the means and log Z

    def forget(self) -> None:
        """Let the next shifts be far from the last, and measure log Z from there."""
        self.last = None

    def __call__(self, shifts: Tensor) -> Tensor:
        """``(frames, n_hidden) -> (frames,)``. A shift of real visibles leaves Z as it is."""
        if self.states is not None:
            masses = self.machine.view().log_marginal(self.states)
            return (shifts.double() @ self.states.to(masses).T + masses).logsumexp(1)
        here = shifts.detach().double()
        means = self._means(shifts.detach())
        before, earlier, log_z = self.last or (here, means, torch.zeros_like(here[:, 0]))
        log_z = log_z + ((here - before) * (means + earlier)).sum(1) / 2
        self.last = here, means, log_z
        return log_z + ((shifts - here) * means).sum(1)

    @torch.no_grad()
    def _means(self, shifts: Tensor) -> Tensor:
        hidden = shifts.repeat(self.n_chains, 1)
        others = (hidden.new_zeros(len(hidden), n) for n in self.machine.shift_sizes[1:])
        view: View = self.machine.shifted(hidden, *others).view()
        law, generator = view.for_jumps(), self.generator
        rows = self.chains[:1]
        odd, self.scouts = _jumps.jump(
            *law, rows, rows, self.scouts, _POOL, kept=_KEPT, generator=generator
        )
        self.chains = view.sweep(view.start_from_odd(odd, generator), _SWEEPS, generator)
        means = _jumps.marginal(*law).posterior(self.chains[:1])
        return means.view(self.n_chains, *shifts.shape).mean(0)
