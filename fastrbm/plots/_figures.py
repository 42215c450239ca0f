"""Making a figure, and saving it."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from fastrbm.storage import atomic
from fastrbm.storage.atomic import PathLike

_DPI = 120


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        # Without this, a notebook shows a figure only once pyplot has been used.
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def new(width: float, height: float) -> Figure:
    return _Figure(figsize=(width, height), dpi=_DPI, layout="constrained")


def saved(figure: Figure, path: PathLike | None) -> Figure:
    """Write the figure to ``path``, if there is one, in the format of its suffix."""
    if path is not None:
        kind, kinds = Path(path).suffix[1:].lower(), figure.canvas.get_supported_filetypes()
        if kind not in kinds:
            raise ValueError(
                f"path must end in a format such as .png, .pdf or .svg, not be {path}."
            )
        with atomic.replacing(path) as file:
            figure.savefig(file, format=kind)
    return figure
