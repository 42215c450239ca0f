"""How closely samples resemble data."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastrbm.quality import moments, neighbours, sets


@dataclass(frozen=True, eq=False)
class SampleQuality:
    """What `sample_quality` found. A figure that is not defined is NaN.

    Attributes:
        mean_error: The root mean square difference of the columns' means, or of the categories'
            frequencies at each site.
        mean_correlation: Pearson's, between the samples' means and the data's.
        covariance_error: As ``mean_error``, for the covariances of different columns or sites.
            For real rows, the variances count too.
        covariance_correlation: Pearson's, between those.
        covariance_slope: Of the samples' against the data's. Below 1, the samples' are too weak.
        sample_accuracy: How often a sample's nearest neighbour is a sample.
        data_accuracy: How often the nearest neighbour of a row of data is one too.
        adversarial_accuracy: The mean of those two. Each is 0.5 if the sets have one law, nearer 1
            if they differ, and nearer 0 if the samples copy the data.
        n_compared: The rows of each set among which a neighbour was sought.
        copies: The share of the samples that equal a row of the data.
        means: ``(2, n)``: the samples' means, then the data's.
        covariances: Likewise. Of more than 2¹⁸, a random choice of about that many is kept.
    """

    mean_error: float
    mean_correlation: float
    covariance_error: float
    covariance_correlation: float
    covariance_slope: float
    sample_accuracy: float
    data_accuracy: float
    adversarial_accuracy: float
    n_compared: int
    copies: float
    means: Tensor = field(repr=False)
    covariances: Tensor = field(repr=False)


def sample_quality(
    samples: Any,
    data: Any,
    *,
    n_categories: int | None = None,
    data_weight: Any = None,
    generator: torch.Generator | None = None,
) -> SampleQuality:
    """Compare two sets of rows by their first two moments and by their nearest neighbours.

    Distances are Euclidean, or for categories the number of sites that differ. Neighbours that tie
    share the vote. Sets of unequal size are compared in random parts of equal size. The work is
    done on the CPU, in time that grows as the square of the rows and memory that does not.

    Args:
        samples: ``(rows, columns)`` of binary, spin or real values. So is ``data``.
        n_categories: Take the values as categories, from 0 to one less than this.
        data_weight: One for each row of ``data``, such as the ``sample_weight`` of `fit`.

    Example:
        >>> data = torch.randint(4, (1000, 30))
        >>> fresh = sample_quality(torch.randint(4, (1000, 30)), data, n_categories=4)
        >>> copied = sample_quality(data, data, n_categories=4)
        >>> round(fresh.adversarial_accuracy, 1), round(copied.adversarial_accuracy, 1)
        (0.5, 0.0)
    """
    samples, data, weight = sets.pair(samples, data, n_categories, data_weight)
    categorical, width = n_categories is not None, data.shape[1]
    *halves, n_compared = neighbours.accuracies(samples, data, weight, categorical, generator)
    ours = moments.Weighted(samples, None, n_categories)
    theirs = moments.Weighted(data, weight, n_categories)
    first = moments.agreement([ours.mean.flatten()], [theirs.mean.flatten()], ours.mean.numel())
    real = not (categorical or moments.two_valued(data))
    n_pairs = math.comb(width + real, 2) * int(n_categories or 1) ** 2
    second = moments.agreement(ours.covariances(real), theirs.covariances(real), n_pairs)
    return SampleQuality(
        mean_error=first.error,
        mean_correlation=first.correlation,
        covariance_error=second.error,
        covariance_correlation=second.correlation,
        covariance_slope=second.slope,
        sample_accuracy=halves[0],
        data_accuracy=halves[1],
        adversarial_accuracy=sum(halves) / 2,
        n_compared=n_compared,
        copies=neighbours.copies(samples, data),
        means=first.values,
        covariances=second.values,
    )
