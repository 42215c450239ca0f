"""What the spike-and-slab ops hand to a backend, and their mathematics in plain torch.

At inverse temperature β the weight and the modulation are multiplied by β.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from fastrbm._backends import philox
from fastrbm._backends.values import Condition, Fault, require
from fastrbm.units.bernoulli import Bernoulli

# Philox's layer for the visibles, the spikes and the slabs.
VISIBLE, SPIKE, SLAB = 0, 1, 2

Product = Callable[[Tensor, Tensor], Tensor]


class Slabs(NamedTuple):
    """A model and its chains on one device, all float32 or all float64, with any strides."""

    batch: Sequence[int]
    visible: Tensor  # (..., D), broadcasting against the batch
    weight: Tensor  # (D, N)
    precision: Tensor  # (D,)
    spike_bias: Tensor  # (..., N), broadcasting against the batch
    slab_mean: Tensor  # (N,)
    modulation: Tensor | None  # (D, N)
    clamp: Tensor | None = None  # Boolean, broadcasting against (*batch, D)
    beta: Tensor | None = None  # (..., 1), broadcasting against the batch; None stands for 1

    def shapes(self) -> list[tuple[int, ...]]:
        """Return those of the visibles, the spikes and the slabs."""
        n_visible, n_hidden = self.weight.shape
        return [(*self.batch, size) for size in (n_visible, n_hidden, n_hidden)]


class Fields(NamedTuple):
    """What the hidden units see of the visibles, before tempering."""

    linear: Tensor  # v W
    quadratic: Tensor | float  # v² Φ

    @classmethod
    def of(cls, model: Slabs, visible: Tensor, product: Product = torch.matmul) -> "Fields":
        quadratic = 0.0 if model.modulation is None else product(visible.square(), model.modulation)
        return cls(product(visible, model.weight), quadratic)

    def tilt(self, model: Slabs, beta: Tensor | float) -> Tensor:
        """Return the spikes' logits less their bias, with the slabs integrated out."""
        linear, quadratic = self
        if isinstance(beta, Tensor) or beta != 1:
            linear, quadratic = beta * linear, beta * quadratic
        tilt = linear * torch.add(model.slab_mean, linear, alpha=0.5)
        return tilt if model.modulation is None else torch.sub(tilt, quadratic, alpha=0.5)

    def log_hidden_mass(self, model: Slabs, beta: Tensor | float) -> Tensor:
        """Return each spike's term of ``log p*(v)``."""
        return -functional.logsigmoid(-(model.spike_bias + self.tilt(model, beta)))


def free_energy(model: Slabs, product: Product = torch.matmul) -> Tensor:
    visible, beta = model.visible, 1.0 if model.beta is None else model.beta
    hidden = Fields.of(model, visible, product).log_hidden_mass(model, beta).sum(-1)
    slabs = 0.5 * model.weight.shape[1] * math.log(2 * math.pi)
    return 0.5 * (model.precision * visible.square()).sum(-1) - hidden - slabs


def sweep(
    model: Slabs, visible: Tensor, fields: Fields, beta: Tensor | float, key: Tensor, step: int
) -> list[Tensor]:
    """Draw the spikes, then the slabs, then the visibles, and return them visible first."""
    shape, hidden_shape, _ = model.shapes()

    def noise(layer: int, shape: Sequence[int]) -> Tensor:
        words = philox.words(key, step, layer, shape)
        return philox.normals(words, visible.dtype)[..., : shape[-1]]

    words = philox.words(key, step, SPIKE, hidden_shape)
    input = fields.tilt(model, beta)
    bits = philox.noise(Bernoulli.noise, words[..., : input.shape[-1]], input.dtype)
    spike = Bernoulli(model.spike_bias).draw(input, bits)
    slab = spike * (beta * fields.linear + model.slab_mean) + noise(SLAB, hidden_shape)
    precision = model.precision
    if model.modulation is not None:
        precision = precision + beta * (spike @ model.modulation.T)
    mean = beta * ((spike * slab) @ model.weight.T) / precision
    drawn = mean + noise(VISIBLE, shape) * precision.rsqrt()
    return [drawn if model.clamp is None else torch.where(model.clamp, visible, drawn), spike, slab]


def gibbs(model: Slabs, key: Tensor, steps: int) -> list[Tensor]:
    state, beta = [model.visible.expand(model.shapes()[0])], model.beta
    for step in range(steps):
        fields = Fields.of(model, state[0])
        state = sweep(model, state[0], fields, 1.0 if beta is None else beta, key, step)
    return state


def anneal(model: Slabs, key: Tensor, betas: Tensor) -> list[Tensor]:
    """Return the state, and after it the float64 log-weights. ``model`` has no β and no clamp."""
    state = [model.visible.expand(model.shapes()[0])]
    log_weights = betas.new_zeros(model.batch, dtype=torch.float64)
    for step in range(len(betas) - 1):
        fields = Fields.of(model, state[0])
        old, new = (fields.log_hidden_mass(model, beta) for beta in betas[step : step + 2])
        log_weights += (new - old).sum(-1, dtype=torch.float64)
        state = sweep(model, state[0], fields, betas[step + 1], key, step)
    return [*state, log_weights]


def conditions(model: Slabs, betas: Tensor | None = None) -> Iterator[Condition]:
    """Cover what a sweep needs of its values, apart from a finite result."""
    for fault, beta in ((Fault.BETAS, betas), (Fault.BETA, model.beta)):
        if beta is not None:
            beta = beta if fault == Fault.BETAS else beta.squeeze(-1)
            yield Condition(fault, 0, (beta >= 0) & (beta <= 1), beta, "lie in [0, 1]")
    precision, modulation = model.precision, model.modulation
    good = (precision >= torch.finfo(precision.dtype).tiny) & (precision < math.inf)
    yield Condition(Fault.PRECISION, 0, good, precision, "be positive and finite")
    if modulation is not None:
        good = (modulation >= 0) & (modulation < math.inf)
        yield Condition(Fault.MODULATION, 0, good, modulation, "be finite and not negative")
    yield Condition(Fault.VISIBLE, 0, model.visible.isfinite(), model.visible, "be finite")


def explain_failed_draw(model: Slabs) -> NoReturn:
    """Raise the error for a sweep that met NaN or overflowed."""
    for name, tensor in (("weight", model.weight), ("units.slab_mean", model.slab_mean)):
        require(tensor.isfinite(), tensor, name, "be finite")
    require(~model.spike_bias.isnan(), model.spike_bias, "units.spike_bias", "not hold NaN")
    message = (
        "The chains overflowed to inf or NaN. A spike-and-slab model whose weights are too large "
        "for its precision has no distribution."
    )
    if model.spike_bias.isposinf().any():
        message += " Also, units.spike_bias holds inf, which a sweep allows but annealing does not."
    raise ValueError(message)
