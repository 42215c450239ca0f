"""Machines whose visibles are spins of -1 and 1."""

from fastrbm._domains import SPIN
from fastrbm.models.dbm import DeepModel
from fastrbm.models.rbm import RestrictedModel


class SpinRBM(RestrictedModel):
    """An `RBM` whose visibles are -1 and 1.

    Example:
        >>> SpinRBM(6, 4).sample(50, steps=10).unique()
        tensor([-1.,  1.])
    """

    domain = SPIN


class SpinDBM(DeepModel):
    """A `DBM` whose visibles are -1 and 1."""

    domain = SPIN
