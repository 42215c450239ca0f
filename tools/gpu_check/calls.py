"""A call of each op, on a model that is wide enough for a cluster of blocks."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bench.flows import Made
from bench.jobs import Place
from fastrbm import ops

_ROWS, _CATEGORIES = 40, 5


def _by_row(*results: Tensor) -> Tensor:
    return torch.cat([x.detach().reshape(_ROWS, -1).double() for x in results], 1)


def _with_gradients(results: Sequence[Tensor], rows: Tensor, other: Tensor) -> Tensor:
    """Add the gradient in the rows, and for each row the same sample of that in ``other``."""
    of_rows, of_other = torch.autograd.grad([x.sum() for x in results], (rows, other))
    sample = of_other.flatten()[:: 1 + other.numel() // 50]
    return _by_row(*results, of_rows, sample.expand(_ROWS, -1))


class Calls:
    """Each method of `OPS` returns a row of results for each chain. A seed fixes the inputs."""

    def __init__(self, place: Place) -> None:
        torch.manual_seed(0)
        sizes, device = (10, 5) if place.device == "cpu" else (300, 130), place.device
        self.visible, self.mean, self.bias, self.weight = (
            place.normal(*shape, scale=0.1)
            for shape in ((_ROWS, sizes[0]), sizes[:1], sizes[1:], sizes)
        )
        self.variance = torch.ones_like(self.mean)
        self.key: Tensor | None = torch.tensor([1, 2], device=device)
        self.betas = torch.linspace(0, 1, 4, device=device)
        self.parity = torch.ones((), dtype=torch.int64, device=device)
        self.layers: Sequence[ops.Unit] = (
            ops.Gaussian(self.mean, self.variance),
            ops.Bernoulli(self.bias),
        )
        self.above_sites: ops.Unit = ops.Spin(self.bias)
        self.indices = torch.randint(_CATEGORIES, (_ROWS, sizes[0] // _CATEGORIES)).to(device)
        self.made = Made(place, sizes)

    @property
    def model(self) -> tuple[list[Tensor], Sequence[ops.Unit]]:
        return [self.weight], self.layers

    def change_in_place(self) -> None:
        assert self.key is not None
        self.key += 1
        self.visible *= 2
        self.weight *= 2
        self.parity -= 1
        self.betas.sqrt_()

    def _leaves(self) -> list[Tensor]:
        return [x.detach().requires_grad_() for x in (self.visible, self.weight)]

    def gibbs(self) -> Tensor:
        return _by_row(*ops.gibbs((self.visible, None), *self.model, steps=3, key=self.key))

    def categorical_gibbs(self) -> Tensor:
        layers = ops.Categorical(self.mean.view(-1, _CATEGORIES)), self.above_sites
        state = ops.gibbs((self.indices, None), [self.weight], layers, steps=3, key=self.key)
        return _by_row(*state, ops.free_energy(state[0], self.weight, layers))

    def anneal(self) -> Tensor:
        state, log_weights = ops.anneal(
            (self.visible, None), *self.model, base=self.layers, betas=self.betas, key=self.key
        )
        return _by_row(*state, log_weights)

    def tempered_gibbs(self) -> Tensor:
        result = ops.tempered_gibbs(
            (self.visible.expand(len(self.betas), -1, -1), None),
            *self.model,
            base=self.layers,
            betas=self.betas,
            steps=3,
            parity=self.parity,
            key=self.key,
        )
        return _by_row(*result.state[0][..., :8], result.accepted.T, result.headings.T)

    def replica_exchange(self) -> Tensor:
        rungs = self.visible[:, :8].unflatten(1, (4, 2)).transpose(0, 1)
        ratios = 10 * rungs[1:, :, 0]
        state, swapped = ops.replica_exchange(rungs, ratios, parity=self.parity, key=self.key)
        return _by_row(*state, swapped.T)

    def mean_field(self) -> Tensor:
        return _by_row(*ops.mean_field((self.visible, None), *self.model, steps=3))

    def energy(self) -> Tensor:
        x, weight = self._leaves()
        hidden = (self.visible[:, : len(self.bias)] > 0).to(x.dtype)
        return _with_gradients([ops.energy((x, hidden), [weight], self.layers)], x, weight)

    def free_energy(self) -> Tensor:
        x, weight = self._leaves()
        return _with_gradients([ops.free_energy(x, weight, self.layers)], x, weight)

    def _with_drelu(self) -> "Calls":
        """The hiddens are so narrow that the model is proper."""
        other, precision = copy.copy(self), torch.full_like(self.bias, 40)
        other.above_sites = ops.DReLU(self.bias, -self.bias, precision, 2 * precision)
        visible = ops.DReLU(self.mean, -self.mean, self.variance, 2 * self.variance)
        other.layers = visible, other.above_sites
        return other

    def drelu_gibbs(self) -> Tensor:
        calls = self._with_drelu()
        return _by_row(calls.gibbs(), calls.mean_field(), calls.categorical_gibbs())

    def drelu_anneal(self) -> Tensor:
        calls = self._with_drelu()
        return _by_row(calls.anneal(), calls.tempered_gibbs())

    def drelu_free_energy(self) -> Tensor:
        calls = self._with_drelu()
        precision = calls.above_sites.tensors()["precision_minus"].requires_grad_()
        x = self._leaves()[0]
        energy = ops.free_energy(x, self.weight, calls.layers)
        return _by_row(_with_gradients([energy], x, precision), calls.energy())

    def _slabs(self) -> tuple[Tensor, Tensor, ops.SpikeSlab]:
        units = ops.SpikeSlab(self.variance, self.bias, modulation=self.weight.square())
        return self.visible, self.weight / 8, units

    def spike_slab_gibbs(self) -> Tensor:
        return _by_row(*ops.spike_slab_gibbs(*self._slabs(), steps=3, key=self.key))

    def spike_slab_anneal(self) -> Tensor:
        state, log_weights = ops.spike_slab_anneal(*self._slabs(), betas=self.betas, key=self.key)
        return _by_row(*state, log_weights)

    def masked_linear(self) -> Tensor:
        x, weight = self._leaves()[0], self.made.weights[0].requires_grad_()
        return _with_gradients(self.made.own(x), x, weight)

    def gated_affine(self) -> Tensor:
        x, logit = self._leaves()[0], self.visible.flip(1).requires_grad_()
        return _with_gradients(ops.gated_affine(x, x.flip(0), logit, inverse=True), x, logit)

    def made_inverse(self) -> Tensor:
        return _by_row(self.made.invert(self.visible))


SAMPLERS: tuple[Callable[[Calls], Tensor], ...] = (
    Calls.gibbs,
    Calls.anneal,
    Calls.tempered_gibbs,
    Calls.categorical_gibbs,
    Calls.drelu_gibbs,
    Calls.drelu_anneal,
    Calls.replica_exchange,
    Calls.spike_slab_gibbs,
    Calls.spike_slab_anneal,
)
_OTHERS: tuple[Callable[[Calls], Tensor], ...] = (
    Calls.free_energy,
    Calls.energy,
    Calls.drelu_free_energy,
    Calls.mean_field,
    Calls.masked_linear,
    Calls.gated_affine,
    Calls.made_inverse,
)
OPS = {call.__name__: call for call in SAMPLERS + _OTHERS}
