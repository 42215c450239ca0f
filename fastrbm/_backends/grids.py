"""The grids on which the GPU kernels multiply bits and spins.

The weights into a unit are rounded to multiples of that unit's step, and each multiple is three
int8 digits. The sums of digits are exact, so every kernel gives the same fields. A unit has no
grid, and is summed in floating point, if its largest weight is not finite, is below `LEAST_PEAK`,
or is beyond the `reach` of most of those that are not 0 and beyond `SAFE_PEAK`.
"""

import numpy as np

# The largest weight is this many steps. It leaves the highest digit room for the others' carry.
MOST_STEPS = 127 * 2**16

# Below this, the step would be nearly subnormal.
LEAST_PEAK = 2.0**-100

# The fields of a layer that sends bits are in nats. With weights up to this, its steps are below
# 1e-6 nats whatever the median is. Local filters have many weights that are nearly 0.
SAFE_PEAK = 8.0


def reach(n_inputs: int) -> float:
    """Return how many times a unit's median weight its largest may be.

    Rounding to the grid errs in proportion to the largest weight, and a float32 sum in proportion
    to its partial sums, which grow with the root of their terms.
    """
    return 2 * float(np.sqrt(np.float32(n_inputs)))
