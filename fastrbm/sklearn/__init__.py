"""Boltzmann machines as a scikit-learn transformer."""

try:
    from sklearn.utils.validation import validate_data  # noqa: F401
except ImportError as error:
    raise ModuleNotFoundError(
        "fastrbm.sklearn needs scikit-learn 1.6 or later. Run pip install '.[all]' in a clone of "
        "fastrbm.",
        name=error.name,
    ) from error

from fastrbm.sklearn._transformer import RBMTransformer

__all__ = ["RBMTransformer"]
