"""The host side of sweeps: at each step, one launch for each layer, or two for a categorical."""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from fastrbm._backends import operands
from fastrbm._backends.operands import ABSENT, Operand
from fastrbm._backends.problem import Problem
from fastrbm._backends.triton import tiles
from fastrbm._backends.triton.kernels.annealing import Annealing
from fastrbm._backends.triton.kernels.digits import BitProduct
from fastrbm._backends.triton.kernels.fields import Part, Sources, form_fields
from fastrbm._backends.triton.kernels.packing import pack_bits, pack_start
from fastrbm._backends.triton.kernels.sites import Logits, draw_sites
from fastrbm._backends.triton.kernels.sweeps import Clamp, half_sweep
from fastrbm._backends.triton.kernels.terms import Planes
from fastrbm._backends.triton.kernels.units import has_closed_form
from fastrbm._backends.triton.launch import Launch
from fastrbm._backends.triton.sites import Sites
from fastrbm._backends.triton.workspace import Workspace
from fastrbm.units.categorical import Categorical
from fastrbm.units.states import categories_of

# Each is called with the number of the step.
Launches = list[Callable[[int], None]]


def layers_of_bits(problem: Problem) -> list[int]:
    """Return the layers that a sampler multiplies as int8. One bfloat16 term costs less."""
    if problem.weights[0].dtype == torch.bfloat16:
        return []
    plain = (i for i, x in enumerate(problem.layers) if not isinstance(x, Categorical))
    return [i for i in plain if operands.sends_bits(problem, i)]


class Sweeps:
    """Gibbs sweeps. Categorical layers send their indices, and the others bits or planes."""

    def __init__(self, space: Workspace, key: Tensor | None, steps: int) -> None:
        problem, layers = space.problem, range(len(space.sizes))
        self.space, self.key, self.steps = space, None if key is None else key.contiguous(), steps
        self.sites = {
            i: Sites(space, i, indexed=self.has_indices(i))
            for i, layer in enumerate(problem.layers)
            if isinstance(layer, Categorical)
        }
        self.counts = [
            1 if key is not None and operands.sends_bits(problem, i) else 3 for i in layers
        ]
        drawn = {i: x.indices for i, x in self.sites.items() if key is not None}
        self.bits = {i: space.bits(i) for i in (() if key is None else layers_of_bits(problem))}
        # An even layer may start from probabilities.
        self.fractional = {i: space.flag() for i in self.bits if i % 2 == 0}
        self.messages = {
            i: space.message(i, self.counts[i] if i % 2 else 3)
            for i in layers
            if i not in drawn and i not in self.bits
        }
        self.state = [
            problem.empty(shape) if (x := drawn.get(i)) is None else x
            for i, shape in enumerate(problem.shapes())
        ]
        self.annealing = [Annealing() for _ in layers]
        self._fields: dict[int, Tensor] = {}

    def has_indices(self, index: int) -> bool:
        """Whether a categorical layer ever sends indices."""
        return True

    def follow(self, betas: Tensor, slots: Tensor | None = None) -> Tensor:
        """Sweep at these β, and return the (parts, rows) sums that will hold the gains."""
        space, layers = self.space, range(len(self.space.sizes))
        sums, parts = space.row_sums(
            [self.sites[i].across if i in self.sites else space.across(i) for i in layers]
        )
        self.annealing = [
            Annealing(space.layer(i, base=True), betas, parts[i], slots) for i in layers
        ]
        return sums

    def run(self) -> list[Tensor]:
        for index in range(len(self.space.sizes)):
            self._start(index)
        even = self.even_half()
        for launch in self.first_step(even):
            launch(0)
        if self.steps > 1:
            later = [*self.half(1), *even]
            for step in range(1, self.steps):
                for launch in later:
                    launch(step)
        return self.state

    def first_step(self, even: Launches) -> Launches:
        return [*self.half(1, from_start=True), *even]

    def even_half(self) -> Launches:
        """Return the launches that follow the odd layers' in each step."""
        return self.half(0)

    def half(self, parity: int, *, from_start: bool = False) -> Launches:
        """Return the launches that update the odd layers, or the even ones."""
        launches: Launches = []
        for index in range(parity, len(self.space.sizes), 2):
            sources = self.sources(index, from_start=from_start)
            launches += self.update(index, sources, self.annealing[index])
        return launches

    def fields(self, index: int) -> Tensor:
        if index not in self._fields:
            self._fields[index] = self.space.fields(index)
        return self._fields[index]

    def clamp(self, index: int) -> Clamp:
        space, problem = self.space, self.space.problem
        held = space.operand(problem.clamp[index], index, torch.bool)
        return Clamp(
            held, held if held.data is None else space.operand(problem.state[index], index)
        )

    def sources(self, index: int, *, from_start: bool = False) -> Sources:
        space, neighbours = self.space, self.space.neighbours(index)
        sent = {i: self._sent(i, from_start) for i in neighbours if i in self.messages}
        return Sources(
            parts=tuple(Part(space.product(i, x, index)) for i, x in sent.items()),
            gathers=tuple(self.sites[i].gather(index) for i in neighbours if i in self.sites),
            bit_parts=tuple(
                self._bit_product(i, index, from_start) for i in neighbours if i in self.bits
            ),
        )

    def over_fields(self, index: int, sources: Sources) -> tuple[int, int, tiles.Tile]:
        """Return the programs of a kernel that sums ``sources``, those in a row, and their tile."""
        space, tile = self.space, self._tile_of(index)
        if not (sources.parts or sources.bit_parts):
            tile = tiles.without_product(space.tile)
        # A narrower tile than the workspace's need not cover all its padding.
        across = space.across(index)
        if tile.units < space.tile.units:
            across = -(-space.sizes[index] // tile.units)
        return space.padded_rows // tile.rows * across, across, tile

    def form(
        self, index: int, sources: Sources, out: Tensor, unwanted: Operand, *, held: bool = False
    ) -> Launch:
        """Return the launch that stores the free parts of ``sources``, or else the held parts."""
        space, (programs, across, tile) = self.space, self.over_fields(index, sources)
        categories = categories_of(space.problem.layers[index])
        sizes = space.rows, space.sizes[index] // categories, across, categories
        arguments = *sizes, space.problem.terms, sources, unwanted, out, held
        return Launch(form_fields, programs, tile, *arguments, *tile[:3])

    def update(self, index: int, sources: Sources, annealing: Annealing) -> Launches:
        if index in self.sites:
            return self.update_sites(index, sources, annealing, self.key)
        space, (programs, across, tile) = self.space, self.over_fields(index, sources)
        message = self.bits.get(index) or self.messages[index]
        launch = Launch(
            half_sweep,
            programs,
            tile,
            *(self.steps - 1, space.rows, space.sizes[index], across, index),
            *(space.problem.terms, sources, space.layer(index), self.clamp(index)),
            *(annealing, self.key, message, self.state[index], space.faults),
            # Without annealing, one compiled kernel can serve both halves.
            index % 2 == 1 and annealing.betas is not None,
            *(0 if index in self.bits else self.counts[index], *tile.constants),
        )
        return [launch]

    def update_sites(
        self, index: int, sources: Sources, annealing: Annealing, key: Tensor | None
    ) -> Launches:
        """Without a key they are only weighed. Either way, `fields` then has their fields."""
        sites, odd = self.sites[index], index % 2 == 1 and annealing.betas is not None
        # The gain of a held site of an even layer depends on its field.
        unwanted = sites.held if odd or annealing.betas is None else ABSENT
        forming, logits = self.logits(index, sources, unwanted)
        arguments = logits, sites.held, annealing, key, sites.indices, self.space.faults, odd
        return [*forming, sites.update(draw_sites, self.steps, *arguments)]

    def logits(self, index: int, sources: Sources, unwanted: Operand) -> tuple[Launches, Logits]:
        """Return a categorical layer's logits, and any launch that must form its fields first."""
        fields = self.fields(index)
        logits = Logits(self.space.layer(index), fields, fields.stride(0), ())
        if not (sources.parts or sources.bit_parts) and (
            sources.fields is None or sources.fields is fields
        ):
            return [], logits._replace(gathers=sources.gathers)
        return [self.form(index, sources, fields, unwanted)], logits

    def _start(self, index: int) -> None:
        space, sites = self.space, self.sites.get(index)
        if sites and sites.indices is not None:
            if index % 2 == 0 or sites.held.data is not None:
                sites.start()
        elif index in self.fractional:
            given, bits = space.operand(space.problem.state[index], index), self.bits[index]
            arguments = index, given, space.layer(index).kind, bits, self.fractional[index]
            space.stream(
                pack_bits, (space.rows, space.sizes[index]), bits, *arguments, space.faults
            )
        elif index % 2 == 0:
            annealing, planes = self.annealing[index]._replace(sums=None), self.messages[index]
            given = space.operand(space.problem.state[index], index)
            start = index, given, space.layer(index), annealing, planes, space.faults
            space.stream(pack_start, (space.rows, space.sizes[index]), planes, *start)

    def _sent(self, index: int, from_start: bool) -> Planes:
        bits = self.counts[index] == 1 and not from_start
        message = self.messages[index]
        return message._replace(top=self.space.only_first) if bits else message

    def _bit_product(self, source: int, target: int, from_start: bool) -> BitProduct:
        """Every step has the start as an argument, so that one compiled kernel serves them all."""
        space, bits, tile = self.space, self.bits[source], self._tile_of(target)
        given = space.problem.state[source] if source in self.fractional else None
        return BitProduct(
            bits,
            space.grid(source, target, bits.length),
            space.matrix(source, target),
            space.operand(given, source),
            self.fractional[source] if from_start else space.only_first,
            *map(tl.constexpr, (tile.bit_depth, tile.bit_stages)),
        )

    def _tile_of(self, index: int) -> tiles.Tile:
        space, of_bits = self.space, [i in self.bits for i in self.space.neighbours(index)]
        annealing, layer = self.annealing[index], space.layer(index)
        by_row = layer.by_row or annealing.base.by_row
        if not has_closed_form(layer):
            return tiles.for_rectified(tiles.for_layer(space.tile, 3, of_bits), by_row)
        if self.key is None or space.problem.clamp[index] is not None:
            return tiles.for_layer(space.tile, 3, of_bits)
        burden = (self.counts[index] > 1) + (annealing.betas is not None) + by_row
        burden += not all(has_closed_form(space.layer(i)) for i in space.neighbours(index))
        return tiles.for_layer(space.tile, burden, of_bits)
