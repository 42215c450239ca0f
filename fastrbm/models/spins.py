"""Machines whose visibles are spins of -1 and 1, under binary hidden units."""

from fastrbm import ops
from fastrbm._domains import SPIN, Domain
from fastrbm.models.dbm import DeepModel
from fastrbm.models.layered import Tensors
from fastrbm.models.rbm import RestrictedModel
from fastrbm.units.unit import Unit


class _SpinTensors(Tensors):
    def lowest(self) -> Unit:
        return ops.Spin(self.biases[0])


class SpinRBM(RestrictedModel):
    """An `RBM` whose visibles are -1 and 1.

    Example:
        >>> SpinRBM(6, 4).sample(50, steps=10).unique()
        tensor([-1.,  1.])
    """

    @property
    def domain(self) -> Domain:
        return SPIN

    def tensors(self) -> Tensors:
        return _SpinTensors(*super().tensors())


class SpinDBM(DeepModel):
    """A `DBM` whose visibles are -1 and 1."""

    @property
    def domain(self) -> Domain:
        return SPIN

    def tensors(self) -> Tensors:
        return _SpinTensors(*super().tensors())
