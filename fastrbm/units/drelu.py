"""Double rectified linear units."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from fastrbm.units.rectified import Rectified, Side
from fastrbm.units.unit import Parameter


@dataclass(frozen=True, eq=False)
class DReLU(Rectified, kind=4):
    """Real units with the energy ``precision * x² / 2 - bias * x``, whose pair depends on x's sign.

    They are those of Tubiana, Cocco and Monasson (eLife, 2019). Equal sides give a Gaussian, and
    ``bias_plus > bias_minus`` two peaks. Parameters are as for `Bernoulli`.
    """

    bias_plus: Parameter
    bias_minus: Parameter
    precision_plus: Parameter
    precision_minus: Parameter
    _: KW_ONLY
    scale: Parameter | None = None
    positive = "precision_plus", "precision_minus"

    def sides(self) -> Sequence[Side]:
        plus = Side(1, self.bias_plus, self.precision_plus)
        return plus, Side(-1, self.bias_minus, self.precision_minus)
