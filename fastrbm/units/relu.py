"""Rectified linear units."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from fastrbm.units.rectified import Rectified, Side
from fastrbm.units.unit import Parameter


@dataclass(frozen=True, eq=False)
class ReLU(Rectified, kind=5):
    """Units of 0 or more with the energy ``precision * x² / 2 - bias * x``: a truncated Gaussian.

    The likeliest value is ``max(0, bias + input) / precision``. Parameters are as for `Bernoulli`.
    """

    bias: Parameter
    precision: Parameter
    _: KW_ONLY
    scale: Parameter | None = None
    positive = ("precision",)

    def sides(self) -> Sequence[Side]:
        return (Side(1, self.bias, self.precision),)
