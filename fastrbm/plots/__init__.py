"""Pictures of models, samples and runs. Each is a matplotlib figure that pyplot never sees."""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fastrbm.plots needs matplotlib. Run pip install '.[all]' in a clone of fastrbm.",
        name=error.name,
    ) from error

from fastrbm.plots._curves import ais_weights, history, ladder
from fastrbm.plots._grids import filters, samples
from fastrbm.plots._quality import moments, pca_overlay

__all__ = ["ais_weights", "filters", "history", "ladder", "moments", "pca_overlay", "samples"]
