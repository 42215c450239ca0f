"""A model that takes and gives rows in the data's own units."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastrbm import _data
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.model import Model
from fastrbm.views.encoded import EncodedView
from fastrbm.views.protocol import View


class Scaled(nn.Module):
    """The model ``base`` of ``(v - location) / scale``, with a name for each column.

    The scaling is done in float64, which is also the dtype of the rows that come back. Likelihoods
    include its Jacobian, unless the visibles are discrete and so have no density.

    Args:
        base: Any model but a `Recurrent` one. It becomes ``.base``, and is not copied.
        location: A number, or one for each column. So is ``scale``, which must be positive.
            Categories take no scaling, and come back as int64.

    Example:
        >>> model = Scaled(fastrbm.RBM(2, 3), scale=255, columns=["left", "right"])
        >>> model.encode([51, 255]).tolist(), model.sample(100, steps=1).unique().tolist()
        ([0.2, 1.0], [0.0, 255.0])
    """

    location: Tensor
    scale: Tensor

    def __init__(
        self,
        base: Model,
        *,
        location: Any = 0.0,
        scale: Any = 1.0,
        columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(base, Model):
            raise TypeError(f"base must be a fastrbm model of rows, not {type(base).__name__}.")
        self.base, self.n_visible = base, base.n_visible
        self.columns = None if columns is None else _names(columns, self.n_visible)
        for name, value, least in (("location", location, -torch.inf), ("scale", scale, 0)):
            tensor = _data.as_real(name, value).detach().double()
            if tensor.shape not in ((), (self.n_visible,)):
                raise ValueError(
                    f"{name} must be one number or {self.n_visible}, not {tuple(tensor.shape)}."
                )
            if (bad := ~(tensor.isfinite() & (tensor > least)).flatten()).any():
                raise ValueError(
                    f"{name} must be finite{' and positive' * (least == 0)}, but for column "
                    f"{int(bad.nonzero()[0])} it is {tensor.flatten()[bad][0].item()}."
                )
            device = next(base.parameters()).device
            self.register_buffer(name, tensor.expand(self.n_visible).to(device).clone())
        if (
            base.domain.categories
            and device.type != "meta"
            and (self.location.any() or (self.scale != 1).any())
        ):
            raise ValueError("A categorical base takes no location and no scale.")

    def check_names(self, frame: Any) -> None:
        """Refuse a data frame whose columns would be misread. This is no public API."""
        names = tuple(getattr(frame, "columns", ()))
        if self.columns and any(isinstance(x, str) for x in names) and names != self.columns:
            raise ValueError(
                f"The model's columns are {list(self.columns)}, but the frame's are {list(names)}. "
                "Pass frame[list(model.columns)]."
            )

    def encode(self, visible: Any) -> Tensor:
        """Return ``(..., n_visible)`` rows as the base sees them."""
        self.check_names(visible)
        rows = _data.as_tensor("visible", visible, self.n_visible).to(self.scale)
        return (rows - self.location) / self.scale

    def decode(self, rows: Any) -> Tensor:
        """Undo `encode`."""
        rows = _data.as_tensor("rows", rows, self.n_visible).to(self.scale)
        return (
            rows.long() if self.base.domain.categories else self.location.addcmul(self.scale, rows)
        )

    def view(self) -> View:
        """Return what samplers and estimators see. This is no part of the public API."""
        like = self.scale if self.base.domain.categories else next(self.parameters())
        return cast(View, EncodedView(self.base.view(), lambda _, x: self.encode(x).to(like)))

    def log_jacobians(self) -> Tensor:
        """Return what each column adds to a log-density. This is no part of the public API."""
        return torch.zeros_like(self.scale) if self.base.domain.discrete else -self.scale.log()

    def forward(self, visible: Any, **options: Any) -> Tensor:
        """Return the base's features."""
        features: Tensor = self.base(self.encode(visible), **options)
        return features

    def free_energy(self, visible: Any) -> Tensor:
        """Return the base's free energy less the log-Jacobian: ``(..., n_visible) -> (...)``."""
        return self.base.free_energy(self.encode(visible)) - self.log_jacobians().sum()

    def log_prob(self, visible: Any, *, log_z: float | Tensor) -> Tensor:
        """Return ``log p(v)`` in nats per row, given log Z from `exact_log_z` or `ais`."""
        return self.base.log_prob(self.encode(visible), log_z=log_z) + self.log_jacobians().sum()

    def elbo(self, visible: Any, *, log_z: float | Tensor, observed: Any = None) -> Tensor:
        """Return a deep base's lower bound on ``log p(v)``. See `DBM.elbo`."""
        if not (isinstance(self.base, BoltzmannMachine) and self.base.is_deep):
            raise NotImplementedError("Only a deep machine needs a bound. Use log_prob.")
        rows, jacobians = self.encode(_data.with_gaps(visible)), self.log_jacobians()
        bound = self.base.elbo(rows, log_z=log_z, observed=observed)
        if observed is not None:
            jacobians = jacobians * _data.as_real("observed", observed).to(jacobians)
        return bound + jacobians.sum(-1).to(bound)

    def reconstruct(self, visible: Any, **options: Any) -> Tensor:
        """Return the base's reconstruction."""
        means: Tensor = cast(Any, self.base).reconstruct(self.encode(visible), **options)
        return means if self.base.domain.categories else self.decode(means)

    def sample(
        self, n: int, *, steps: int | None = None, data: Any = None, **options: Any
    ) -> Tensor:
        """Return ``n`` of the base's samples. See `RBM.sample`."""
        data = None if data is None else self.encode(data)
        return self.decode(self.base.sample(n, steps=steps, data=data, **options))

    def impute(self, visible: Any, observed: Any = None, **options: Any) -> Tensor:
        """Fill in the units that are not observed, and leave the others exactly as they are."""
        self.check_names(visible)
        visible = _data.as_tensor("visible", _data.with_gaps(visible), self.n_visible).to(
            self.scale
        )
        observed = ~visible.isnan() if observed is None else observed
        filled = cast(Any, self.base).impute(self.encode(visible), observed, **options)
        if self.base.domain.categories:
            return self.decode(filled)
        observed = _data.as_real("observed", observed).to(visible.device)
        return torch.where(observed, visible, self.decode(filled))


def _names(columns: Sequence[str], n_columns: int) -> tuple[str, ...]:
    names = tuple(columns)
    if isinstance(columns, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must list a string for each column, not be {columns!r}.")
    if not len(names) == len(set(names)) == n_columns:
        raise ValueError(f"columns must have {n_columns} different names, not {len(set(names))}.")
    return tuple(map(str, names))
