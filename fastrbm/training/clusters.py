"""Whether rows fall into clusters, and which of them belong together."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fastrbm._domains import Domain

# Clusters are looked for in this many rows, and along this many of their principal components.
_MEASURED_ROWS, _COMPONENTS = 512, 4

# The gaps that show clusters. Among distances, MNIST has 0.05 and faces 0.11. Along components,
# those that chance leaves shrink with the root of the rows: MNIST has 4, and faces 8.
_DISCRETE_GAP, _REAL_GAP, _COMPONENT_GAP = 0.1, 0.2, 11.0

# A first look is for at most this many clusters, of which two must have this share of the rows.
_FEW_CLUSTERS, _LARGE_SHARE = 8, 0.1

# K-means tries up to this many centres, along as many components, for this many rounds each.
_MOST_CLUSTERS, _ROUNDS = 32, 3

# A cluster has at least this many rows, as its centre goes into the weights and must not give one
# away. Its gap to any other is this many times the sum of their mean absolute deviations, which an
# outlier hardly moves. The halves of a uniform law have 2.
_LEAST_ROWS, _SEPARATION = 10, 3.2

# The gap's square counts less this many times what it would be between random sets of those sizes.
_CHANCE = 3.0

# The deviation of discrete rows counts as at least this, or a few common flips would be a cluster.
_LEAST_SPREAD = 0.32


def measured(rows: Tensor, domain: Domain) -> Tensor:
    """Return the units of as many rows as are looked at, in float64 on the CPU."""
    # A generator of its own leaves training's random stream as it is.
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    return domain.units(rows[order[:_MEASURED_ROWS].to(rows.device)].cpu(), torch.float64)


def _centred(units: Tensor, domain: Domain) -> Tensor:
    """Return probabilities or standardised values, less their means."""
    if domain.discrete:
        units = domain.probability(units)
    else:  # A constant column must become zero before it is divided by nearly that.
        units = (units - units[0]) / (units - units[0]).std(0).clamp(min=1e-300)
    return units - units.mean(0)


def _components(centred: Tensor, n: int) -> Tensor:
    """Return each row's place along at most ``n`` leading principal components."""
    is_wide = centred.shape[1] > len(centred)
    variances, axes = torch.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
    variances, axes = variances[-n:].clamp(min=0), axes[:, -n:]
    places = axes * variances.sqrt() if is_wide else centred @ axes
    kept: Tensor = places * (variances > 1e-9 * variances[-1])
    return kept


def is_clustered(rows: Tensor, domain: Domain) -> bool:
    """Whether there are wide gaps among a typical row's distances, or in the leading components.

    The first shows many tight clusters, and the second a few, even if they are loose or rare.
    """
    if (n := len(some := measured(rows, domain))) < 8:
        return False
    centred = _centred(some, domain)
    products = centred @ centred.T
    squares = products.diagonal()
    if domain.discrete:  # Add the noise of bits that are drawn with these probabilities.
        chances = domain.probability(some)
        squares = squares + (chances * (1 - chances)).sum(1)
    # The nearest is the row itself, and the furthest few may be outliers.
    distances = (squares + squares[:, None] - 2 * products).sort().values[:, 1 : n * 19 // 20]
    gap = distances.diff().amax(1).median() / distances.mean().clamp(min=1)
    if gap > (_DISCRETE_GAP if domain.discrete else _REAL_GAP):
        return True
    points = _components(centred, _COMPONENTS)
    places = (n * points / points.norm(dim=0).clamp(min=1e-300)).sort(0).values
    outliers = max(2, n // 100)
    if places[outliers:-outliers].diff(dim=0).max() > _COMPONENT_GAP:
        return True
    # Clusters can also hide each other's gaps along every component.
    sizes = _partition(points, _FEW_CLUSTERS, domain).sum(1)
    return bool((sizes > _LARGE_SHARE * n).sum() > 1)


def partition(units: Tensor, domain: Domain) -> Tensor:
    """Return a row for each cluster, with ones at its members among `measured` rows."""
    return _partition(_components(_centred(units, domain), _MOST_CLUSTERS), _MOST_CLUSTERS, domain)


def _partition(points: Tensor, most: int, domain: Domain) -> Tensor:
    """K-means starts from ever more points that are far from each other.

    Its cells are joined unless they lie apart, and the most clusters win.
    """
    best, seeds = torch.ones_like(points[:, :1]).T, points[:1]
    for _ in range(most - 1):
        furthest = torch.cdist(points, seeds).amin(1).argmax()
        seeds = torch.cat([seeds, points[furthest, None]])
        found = _joined(points, _k_means(points, seeds), _LEAST_SPREAD * domain.discrete)
        best = found if len(found) > len(best) else best
    return _k_means(points, means(best, points))


def explained(members: Tensor, units: Tensor, domain: Domain) -> float:
    """Return the share of the variance that lies between the clusters."""
    centred = _centred(units, domain)
    return (
        members.sum(1) @ means(members, centred).square().sum(1) / centred.square().sum()
    ).item()


def means(members: Tensor, points: Tensor) -> Tensor:
    return members @ points / members.sum(1, keepdim=True)


def _k_means(points: Tensor, centres: Tensor) -> Tensor:
    """The outliers of a tiny cell go to the nearest of the others."""
    for _ in range(_ROUNDS):
        sizes = (cells := _nearest(points, centres)).sum(1)
        is_kept = (sizes >= _LEAST_ROWS).index_fill_(0, sizes.argmax(), True)
        centres = means(cells[is_kept], points)
    return _nearest(points, centres)


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    cells = one_hot(torch.cdist(points, centres).argmin(1)).T.to(points)
    return cells[cells.any(1)]


def _joined(points: Tensor, cells: Tensor, least_spread: float) -> Tensor:
    """Join any two cells that are not far apart for their spreads along the line between them."""
    own = cells.T @ (centres := means(cells, points))
    along = (points - own) @ centres.T - ((points - own) * own).sum(1, keepdim=True)
    gaps = torch.cdist(centres, centres)
    spreads = (means(cells, along.abs()) / gaps).clamp(min=least_spread)
    # In many dimensions, chance alone puts the mean of a few points far from the others.
    chance = (points - own).square().sum(1).median() / cells.sum(1)
    gaps = (gaps**2 - _CHANCE * (chance + chance[:, None])).clamp(min=0).sqrt()
    links = (~(gaps > _SEPARATION * (spreads + spreads.T))).fill_diagonal_(True).to(points)
    for _ in range(len(links).bit_length()):
        links = (links @ links).clamp(max=1)
    return links[links.tril(-1).sum(1) == 0] @ cells
