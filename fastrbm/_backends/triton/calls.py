"""The ops on the Triton kernels, with one tile configuration."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm._backends import operands, resampling
from fastrbm._backends.flows import Autoregression, Gated, Masked
from fastrbm._backends.philox import Coins, Uniforms
from fastrbm._backends.problem import Exchange, Ladder, Problem, Tempered
from fastrbm._backends.resampling import Population
from fastrbm._backends.site_energies import SiteEnergies
from fastrbm._backends.slabs import Slabs
from fastrbm._backends.subjects import Subject, outline
from fastrbm._backends.triton import energies, flows, tiles
from fastrbm._backends.triton.kernels import terms
from fastrbm._backends.triton.kernels.resampling import resample
from fastrbm._backends.triton.kernels.streams import fill_uniforms, toss_coins
from fastrbm._backends.triton.kernels.units import kind_of
from fastrbm._backends.triton.launch import Launch, over
from fastrbm._backends.triton.mean_field import MeanField
from fastrbm._backends.triton.sites import gather_rows
from fastrbm._backends.triton.slabs import SlabSweeps
from fastrbm._backends.triton.sweeps import Sweeps
from fastrbm._backends.triton.tempering import Tempering, exchange_replicas
from fastrbm._backends.triton.workspace import Workspace

INTERPRETED = bool(terms.INTERPRETED)
SITE_ENERGIES = SiteEnergies("triton", gather_rows)


def takes(problem: Problem) -> bool:
    return all(kind_of(layer) is not None for layer in problem.layers)


@dataclass(frozen=True)
class Kernels:
    """Without a tile, each call takes the one that suits the interpreter."""

    name = "triton"
    tile: tiles.Tile | None = None

    def _tile(self, subject: Subject) -> tiles.Tile:
        return self.tile or tiles.for_interpreter(outline(subject))

    def _space(self, problem: Problem) -> Workspace:
        return Workspace(problem, self._tile(problem))

    def gibbs(self, problem: Problem, key: Tensor, steps: int) -> list[Tensor]:
        return Sweeps(self._space(problem), key, steps).run()

    def mean_field(self, problem: Problem, steps: int) -> list[Tensor]:
        return MeanField(self._space(problem), steps).run()

    def anneal(self, problem: Problem, key: Tensor, betas: Tensor) -> tuple[list[Tensor], Tensor]:
        sweeps = Sweeps(self._space(problem), key, len(betas) - 1)
        sums = sweeps.follow(operands.schedule(betas, problem))
        return sweeps.run(), sums.sum(0).view(problem.batch)

    def tempered_gibbs(self, problem: Problem, key: Tensor, ladder: Ladder, steps: int) -> Tempered:
        return Tempering(self._space(problem), key, ladder, steps).result()

    def replica_exchange(self, exchange: Exchange) -> tuple[list[Tensor], Tensor]:
        return exchange_replicas(exchange)

    def energy(self, problem: Problem) -> Tensor:
        return energies.energy(self._space(problem), None)

    def free_energy(self, problem: Problem, with_means: bool) -> tuple[Tensor, Tensor]:
        means = problem.empty(problem.shapes()[1] if with_means else (0,))
        return energies.energy(self._space(problem), means if with_means else None), means

    def gradients(
        self, problem: Problem, grad: Tensor, means: Tensor | None, needed: Sequence[bool]
    ) -> list[Tensor]:
        return energies.Backward(self._space(problem), grad, means).run(needed)

    def uniforms(self, stream: Uniforms) -> Tensor:
        key, length = stream.key.contiguous(), stream.length
        drawn = operands.empty(key, (length,), torch.float64)
        over(fill_uniforms, -(-length // 64) * 16, 256, length, key, drawn)()
        return drawn

    def bernoulli(self, coins: Coins) -> Tensor:
        chances, key, count = (
            coins.probabilities,
            coins.key.contiguous(),
            coins.probabilities.numel(),
        )
        bits = operands.empty(chances, chances.shape)
        over(toss_coins, -(-count // 64), 8, count, key, chances, bits)()
        return bits

    def resample(self, population: Population) -> list[Tensor]:
        *vectors, n_rows, key = population
        results, shape = operands.for_resampling(population.now, n_rows), outline(population)
        given = n_rows, *vectors, key.contiguous(), *results, *resampling.CONSTANTS
        Launch(resample, 1, tiles.POPULATION, shape.rows, *given, shape.small[0].bit_length())()
        return results

    def spike_slab_gibbs(self, model: Slabs, key: Tensor, steps: int) -> list[Tensor]:
        return SlabSweeps(model, self._tile(model), key).gibbs(steps)

    def spike_slab_anneal(self, model: Slabs, key: Tensor, betas: Tensor) -> list[Tensor]:
        return SlabSweeps(model, self._tile(model), key).anneal(betas)

    def masked_linear(self, layer: Masked) -> Tensor:
        return flows.masked_linear(layer, self._tile(layer))

    def masked_linear_gradients(
        self, layer: Masked, output: Tensor, grad: Tensor, needed: Sequence[bool]
    ) -> list[Tensor]:
        return flows.masked_linear_gradients(layer, self._tile(layer), output, grad, needed)

    def gated_affine(self, step: Gated) -> tuple[Tensor, Tensor]:
        return flows.gated_affine(step, self._tile(step))

    def gated_affine_gradients(
        self, step: Gated, grad_y: Tensor, grad_log_det: Tensor
    ) -> list[Tensor]:
        return flows.gated_affine_gradients(step, self._tile(step), grad_y, grad_log_det)

    def made_inverse(self, network: Autoregression) -> Tensor:
        tile = self._tile(network)
        # Its block has three axes, and the interpreter takes 2^20 values at most.
        return flows.made_inverse(network, tile._replace(rows=min(tile.rows, 256)))
