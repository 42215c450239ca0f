"""The view of a model that lies behind a flow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrbm.views.protocol import View


class EncodedView:
    """The base's view, with data encoded on its way in. Z is the base's, and chains stay there."""

    def __init__(self, base: View, encode: Callable[[str, Any], Tensor]) -> None:
        self._base, self._encode = base, encode

    @torch.no_grad()
    def rows(self, name: str, data: Any) -> Tensor:
        return self._base.rows(f"The encoded {name}", self._encode(name, data))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)
