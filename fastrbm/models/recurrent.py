"""An RBM for each frame of a sequence, with biases that a GRU sets from the frames before it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from fastrbm import _data, _memory, _sequences
from fastrbm._arguments import count
from fastrbm._backends import recurrence
from fastrbm._backends.choice import without_autocast
from fastrbm._ranks import seeded
from fastrbm._sequences import Sequences
from fastrbm.models.model import Model, Reduced, sound
from fastrbm.models.piaf import PIAF
from fastrbm.models.rbm import RBM, GaussianRBM, require_binary_hiddens
from fastrbm.models.smoothing.particles import Smoother
from fastrbm.models.smoothing.sums import particle_cost
from fastrbm.models.spike_slab import SpikeSlabRBM
from fastrbm.modes import search
from fastrbm.partition import frames
from fastrbm.partition.frames import FrameAISResult
from fastrbm.sampling.sampler import Sampler
from fastrbm.views.protocol import checked_log_z

READOUT_GAIN = 0.1


class Recurrent(nn.Module):
    """``p(v_1 … v_T) = Π_t p_base(v_t)``, with the base's biases shifted by a GRU's last output.

    The hidden biases vary, and the visible ones too unless the machine is a `SpikeSlabRBM`.

    Methods take ``(batch, time, n_visible)`` with optional ``lengths``, or a list of ``(time,
    n_visible)`` sequences. Padding may hold anything, and gives zeros in every result.

    Args:
        base: An `RBM`, a `GaussianRBM`, a `SpikeSlabRBM` or a `PIAF`. It becomes ``.base``.
        hidden_size: The GRU's units.

    Example:
        >>> model, x = Recurrent(fastrbm.GaussianRBM(6, 4), hidden_size=8), torch.ones(2, 9, 6)
        >>> model(x).shape, model.log_prob(x, log_z=model.exact_log_z(x)).shape
        (torch.Size([2, 9, 4]), torch.Size([2, 9]))
    """

    # The GRU reads (v - location) / scale, and the readouts are multiplied by shift_scale.
    location: Tensor
    scale: Tensor
    shift_scale: Tensor

    def __init__(self, base: RBM | GaussianRBM | SpikeSlabRBM | PIAF, *, hidden_size: int) -> None:
        super().__init__()
        if not isinstance(base, RBM | GaussianRBM | SpikeSlabRBM | PIAF):
            raise TypeError(
                "base must be an RBM, a GaussianRBM, a SpikeSlabRBM or a PIAF, not "
                f"{type(base).__name__}."
            )
        require_binary_hiddens(base)
        self.base, self.n_visible, self.n_hidden = base, base.n_visible, base.n_hidden
        self.hidden_size, like = count("hidden_size", hidden_size), next(base.parameters())
        place: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
        self.rnn = nn.GRU(self.n_visible, self.hidden_size, batch_first=True, **place)
        self.readout = nn.Linear(self.hidden_size, sum(base.shift_sizes), bias=False, **place)
        self.readout.weight.detach().mul_(READOUT_GAIN)
        self.register_buffer("location", torch.zeros(self.n_visible, **place))
        self.register_buffer("scale", torch.ones(self.n_visible, **place))
        self.register_buffer("shift_scale", torch.ones(sum(base.shift_sizes), **place))

    def forward(self, x: Any, lengths: Any = None) -> Tensor:
        """Return each frame's features, as ``(batch, time, n_hidden)``."""
        return self._each(self._sequences(x, lengths), lambda model, rows: model(rows))

    def free_energy(self, x: Any, lengths: Any = None) -> Tensor:
        """Return each frame's free energy given those before it, as ``(batch, time)`` nats."""
        return self._each(self._sequences(x, lengths), lambda model, rows: model.free_energy(rows))

    def reconstruct(self, x: Any, lengths: Any = None, *, exact: bool = True) -> Tensor:
        """Return the base's reconstruction of each frame. ``exact`` is that of `PIAF.decode`."""
        options, sequences = self._decoding(exact), self._sequences(x, lengths)
        return self._each(sequences, lambda model, rows: model.reconstruct(rows, **options))

    def log_prob(self, x: Any, lengths: Any = None, *, log_z: Tensor) -> Tensor:
        """Return each frame's log-probability given those before it, as ``(batch, time)`` nats.

        ``log_z`` is ``(batch, time)`` too, from `exact_log_z` or `ais` on the same sequences.
        """
        sequences = self._sequences(x, lengths, checked=True)
        if getattr(checked_log_z(log_z), "shape", None) != sequences.present.shape:
            raise ValueError(
                f"log_z must have shape {tuple(sequences.present.shape)}, as each frame has its "
                "own. Pass model.exact_log_z(x, lengths) or model.ais(x, lengths).log_z."
            )
        own = torch.as_tensor(log_z, device=self.scale.device)[sequences.present]
        return self._each(sequences, lambda model, rows: model.log_prob(rows, log_z=own))

    @torch.no_grad()
    def exact_log_z(self, x: Any, lengths: Any = None, *, max_units: int = 25) -> Tensor:
        """Return each frame's log Z, as ``(batch, time)`` float64. See `fastrbm.exact_log_z`."""
        sequences, machine = self._sequences(x, lengths, checked=True), self.machine
        shifts = self._shifts(sequences)
        if machine.binary:
            view = machine.shifted(*shifts).view()
            return sequences.spread(frames.exact(view, len(shifts[0]), self.n_visible, max_units))
        # A real frame's other shift only moves its density, so one table over h serves them all.
        return sequences.spread(frames.tilted(machine.view(), shifts[0], max_units))

    @torch.no_grad()
    def ais(
        self,
        x: Any,
        lengths: Any = None,
        *,
        n_steps: int = 1000,
        n_chains: int = 16,
        reverse: bool = True,
        generator: torch.Generator | None = None,
    ) -> FrameAISResult:
        """Estimate each frame's log Z with ``n_chains`` chains of its own. See `fastrbm.ais`."""
        sequences = self._sequences(x, lengths, checked=True)
        self.machine.view().require_chains(count("n_chains", n_chains, least=2))
        self.machine.view().certify()
        machine = self._explored(generator).machine
        shifts, rows = self._shifts(sequences), sequences.rows()
        with without_autocast(rows.device):
            return frames.ais(
                machine.shifted(*shifts).view(),
                self.base.encoded_rows("x", rows) if len(rows) else rows,
                sequences.spread,
                n_steps=n_steps,
                n_chains=n_chains,
                reverse=reverse,
                generator=generator,
            )

    def sample(self, n: int, *, n_frames: int, steps: int | None = None, **options: Any) -> Tensor:
        """Return ``n`` new sequences of ``n_frames``. The options are those of `generate`."""
        self.base.view().require_chains(count("n", n, least=0))
        nothing = self.scale.new_zeros(n, 0, self.n_visible)
        return self.generate(nothing, n_frames=n_frames, steps=steps, **options)

    @torch.no_grad()
    def generate(
        self,
        prefix: Any,
        lengths: Any = None,
        *,
        n_frames: int,
        steps: int | None = None,
        sampler: Sampler | None = None,
        exact: bool = True,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return the frames that follow each prefix: ``(batch, n_frames, n_visible)``.

        Each frame is drawn from its distribution given those before it, and then takes any
        ``steps`` steps of ``sampler``. ``exact`` is that of `PIAF.decode`.
        """
        sequences = self._sequences(prefix, lengths, checked=True)
        (n, _, _), ends = sequences.frames.shape, sequences.lengths
        n_frames = count("n_frames", n_frames, least=0)
        n_bytes, what = n * n_frames * self.scale.nbytes, f"{n:,} x {n_frames:,} frames"
        _memory.require(n_bytes, self.scale.device, what, "Generate fewer at a time.")
        result = self.scale.new_empty(n, n_frames, self.n_visible)
        options = {"sampler": sampler, "generator": generator, **self._decoding(exact)}
        if n == 0:
            return result
        base = self._explored(generator)
        state = self.states(sequences.frames)[torch.arange(n, device=ends.device), ends]
        for t in range(n_frames):
            model = base.shifted(*self.read_out(state))
            result[:, t] = frame = model.sample(n, steps=steps, **options)
            state = self.states(frame[:, None], state)[:, 1]
        return result

    @torch.inference_mode(False)  # A flow imputes by its gradients.
    @torch.no_grad()
    def impute(self, x: Any, observed: Any = None, lengths: Any = None, **options: Any) -> Tensor:
        """Fill in the missing values, given all the observed ones of their sequence.

        ``observed`` and the options are those of the base's ``impute``. With ``mean_field=True``,
        each frame is filled in turn, and takes no account of those after it.
        """
        if isinstance(observed, list | tuple) and len(observed) and np.ndim(observed[0]) == 2:
            observed = _sequences.as_sequences("observed", observed, None, self.n_visible).frames
        sequences = self._sequences(_data.with_gaps(x), lengths)
        known, observed = self.base.partly_observed(sequences.frames, observed)
        present, known = sequences.present[..., None], known.clone()
        observed = observed.expand_as(known) | ~present
        self.base.impute(known[:0], **options)  # This only checks the options.
        base = self._explored(options.get("generator") or seeded(0, known.device))
        if not options.get("mean_field"):
            self._smooth(base, known, observed, sequences.lengths, **options)
        state = known.new_zeros(len(known), self.hidden_size)
        for t in range(0 if observed.all() else known.shape[1]):
            model = base.shifted(*self.read_out(state))
            known[:, t] = model.impute(known[:, t], observed[:, t], **options)
            state = self.states(known[:, t, None], state)[:, 1]
        return known * present

    def _smooth(
        self,
        base: Model,
        known: Tensor,
        observed: Tensor,
        lengths: Tensor,
        *,
        sample: bool = False,
        steps: int = 100,
        generator: torch.Generator | None = None,
        **_: Any,
    ) -> None:
        """Fill in, and mark as observed, the sequences that cannot be done a frame at a time."""
        generator = generator if sample else generator or seeded(0, known.device)
        size = sum(x.numel() for x in self.parameters())
        first = known.new_zeros(1, self.hidden_size)
        for i, length in enumerate(lengths.tolist()):
            frames, seen = known[i, :length], observed[i, :length]
            later = seen[int(seen.all(1).cumprod(0).sum()) + 1 :]
            # Frames after a gap matter to a mean, and to a draw if anything of them is observed.
            if later.any() if sample else len(later):
                given = size + particle_cost(base, seen), sample, steps, generator
                smoother = Smoother(base, self.states, self.read_out, *given)
                with without_autocast(known.device):
                    frames[:], seen[:] = smoother.filled(frames, seen, first), True

    @property
    def machine(self) -> Model:
        """The RBM beneath the wrappers. This is no part of the public API."""
        return self.base.machine

    def view(self) -> NoReturn:
        """Raise an error, as no one distribution serves every frame."""
        raise TypeError(
            "A Recurrent model has a distribution and a log Z for each frame. Call its own "
            "exact_log_z(x), ais(x) or generate(prefix, ...)."
        )

    def reduce(self, sequences: Sequences) -> Reduced:
        """Return checked frames as the rows of one machine. This is no public API."""
        sequences = sequences.to(self.scale)
        reduced = self.base.reduce(_data.as_rows("batch", sequences.rows(), self.n_visible))
        shifts = self._shifts(sequences, precise=False)
        return reduced._replace(machine=reduced.machine.shifted(*shifts))

    def _explored(self, generator: torch.Generator | None) -> Model:
        """Return the base with the landmarks from which each frame's chains look for its modes."""
        _data.require_numbers(self)
        with without_autocast(self.scale.device):
            view = self.base.view()
            landmarks = search.landmarks(view, search.explore(view, None, 0, generator), generator)
        return self.base.remembering(landmarks).snapshot()

    def _decoding(self, exact: bool) -> dict[str, Any]:
        return {"exact": exact} if isinstance(self.base, PIAF) else {}

    def sequences(self, x: Any, lengths: Any, name: str) -> Sequences:
        """Return them padded, in their own dtype. This is no part of the public API."""
        if isinstance(x, Tensor) and x.device != self.scale.device:
            raise ValueError(f"{name} is on {x.device}, but the model is on {self.scale.device}.")
        return _sequences.as_sequences(name, x, lengths, self.n_visible)

    def _sequences(self, x: Any, lengths: Any, *, checked: bool = False) -> Sequences:
        sequences = self.sequences(x, lengths, "x")
        if checked:
            _sequences.check_values("x", sequences, self.scale.dtype, binary=self.base.binary)
        return sequences.to(self.scale)

    def states(self, x: Tensor, first: Tensor | None = None, *, precise: bool = True) -> Tensor:
        """Return the GRU's output before each frame, and after the last. This is no public API."""
        first = x.new_zeros(len(x), self.hidden_size) if first is None else first
        if x.numel() == 0:
            return first[:, None].expand(-1, x.shape[1] + 1, -1)
        with without_autocast(x.device) if precise else nullcontext():
            x, start = (x - self.location) / self.scale, first[None].contiguous()
            outputs = recurrence.outputs(self.rnn, x, start, precise=precise)
        return torch.cat([first[:, None], outputs.to(first)], dim=1)

    def read_out(self, states: Tensor) -> tuple[Tensor, ...]:
        """Return the arguments of the base's ``shifted``. This is no public API."""
        with without_autocast(states.device):
            shifts = self.shift_scale * self.readout(states)
        return torch.split(shifts, list(self.base.shift_sizes), dim=-1)

    def _shifts(self, sequences: Sequences, *, precise: bool = True) -> tuple[Tensor, ...]:
        """Return the shifts of the hidden biases and of any visible ones, a row for each frame."""
        states = self.states(sequences.frames, precise=precise)
        return self.read_out(sequences.rows(states[:, :-1]))

    def _each(self, sequences: Sequences, method: Callable[[Any, Tensor], Tensor]) -> Tensor:
        model = self.base.shifted(*self._shifts(sequences))
        return sequences.spread(sound(self, method(model, sequences.rows())))
