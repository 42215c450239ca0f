"""The host side of parallel tempering, and of swaps alone."""

import torch
from torch import Tensor

from fastrbm._backends import faults, operands
from fastrbm._backends.problem import Exchange, Ladder, Tempered
from fastrbm._backends.triton.kernels import swaps
from fastrbm._backends.triton.kernels.fields import Sources
from fastrbm._backends.triton.kernels.sweeps import weigh_fields
from fastrbm._backends.triton.launch import Launch, over
from fastrbm._backends.triton.sweeps import Launches, Sweeps
from fastrbm._backends.triton.tiles import STREAMING
from fastrbm._backends.triton.workspace import Workspace


class Tempering(Sweeps):
    """A replica stays in its row, and only its slot moves: the row of the rung that it stands on.

    The even layers are weighed for the swaps, and drawn after them from the same fields.
    """

    def __init__(self, space: Workspace, key: Tensor, ladder: Ladder, steps: int) -> None:
        super().__init__(space, key, steps)
        problem, rows = space.problem, space.rows
        self.ladder = operands.checked_ladder(ladder, problem)
        self.replicas = swaps.Replicas(
            problem.empty((rows,), torch.int32),
            problem.empty((rows, 2)),
            problem.empty((rows,), torch.int64),
        )
        accepted, headings, round_trips = operands.tallies(problem)
        self.records = swaps.Records(
            accepted, headings, round_trips, problem.empty((rows,), torch.int32)
        )
        self.gains = self.follow(self.replicas.betas, self.replicas.slots)
        self.extents = rows, rows // len(ladder.betas)

    def result(self) -> Tempered:
        space, (*tallies, rows) = self.space, self.records
        arguments = *self.extents, *self.ladder, self.replicas, self.records, space.faults
        over(swaps.start_swaps, space.rows, STREAMING.rows, *arguments)()
        state = [x.view(len(rows), -1).index_select(0, rows).view(x.shape) for x in self.run()]
        return Tempered(state, *tallies)

    def even_half(self) -> Launches:
        space, layers = self.space, len(self.space.sizes)
        weighings, draws = [], []
        for index in range(0, layers, 2):
            weighings += self._weigh(index)
            kept, annealing = Sources(self.fields(index)), self.annealing[index]
            draws += self.update(index, kept, annealing._replace(sums=None))
        swap = over(
            swaps.swap_slots,
            space.rows,
            STREAMING.rows,
            *(*self.extents, layers, len(self.gains), self.gains, self.key),
            *(self.ladder.betas, self.ladder.parity, self.replicas, self.records, space.faults),
        )
        return [*weighings, swap, *draws]

    def _weigh(self, index: int) -> Launches:
        space, sources, annealing = self.space, self.sources(index), self.annealing[index]
        if index in self.sites:
            return self.update_sites(index, sources, annealing, None)
        programs, across, tile = self.over_fields(index, sources)
        launch = Launch(
            weigh_fields,
            programs,
            tile,
            *(space.rows, space.sizes[index], across, space.problem.terms),
            *(sources, self.fields(index), space.layer(index), self.clamp(index)),
            *(annealing, *tile.constants),
        )
        return [launch]


def exchange_replicas(exchange: Exchange) -> tuple[list[Tensor], Tensor]:
    (state, copies), log_ratio = operands.copies(exchange), exchange.log_ratio
    swapped = log_ratio.new_empty(log_ratio.shape, dtype=torch.bool)
    pairs, chains, flags = swapped.numel(), swapped[0].numel(), swapped.view(torch.uint8)
    given = log_ratio, exchange.parity, exchange.key.contiguous()
    reports = faults.slots(log_ratio.device)
    over(swaps.decide_swaps, pairs, STREAMING.rows, pairs, chains, *given, flags, reports)()
    share = STREAMING.rows * STREAMING.units
    for source, target, words in copies:
        over(swaps.move_rows, len(source), share, pairs, chains, words, flags, source, target)()
    return state, swapped
