"""The matrices of Winograd's F(4x4, 3x3) and F(4x4, 5x5).

Multiplying two polynomials is evaluating both at enough points, multiplying the values, and interpolating. Correlation
is the transpose of that in one argument, so TILE outputs of a filter g over `span = TILE + size - 1` inputs d are

    y = A' [(G g) * (B d)]

with one row of A, G and B for each point. A and G evaluate (powers of the point), B interpolates (the coefficients of
the product of `x - q` over all other points q), and G also takes the interpolation's divisor. In two dimensions each
matrix acts on both axes. The gradients run the same three matrices the other way.

The points are 0, pairs p and -p, and infinity, in that order.
"""

import functools

import numpy as np
from numpy.polynomial import polynomial

TILE = 4
SIZES = 3, 5  # of a filter
# By tile and filter size. Points near 1 keep the rounding error low. Tiles of 8 are only fit for one axis.
_PAIRS = {
    (4, 3): (0.625, 1.5),
    (4, 5): (0.5, 1.0, 2.0),
    (8, 3): (0.375, 0.75, 1.25, 2.5),
    (8, 5): (0.375, 0.6875, 1.0, 1.5, 2.75),
}


@functools.cache
def matrices(size: int, tile: int = TILE) -> dict[str, np.ndarray]:
    """A, G and B, under the names of what they act on."""
    points = np.array([0.0, *(sign * point for point in _PAIRS[tile, size] for sign in (1, -1))])
    others = [np.delete(points, index) for index in range(len(points))]
    divisors = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])
    interpolation = [np.append(polynomial.polyfromroots(rest), 0) for rest in others]
    return {
        "tile": np.vstack([polynomial.polyvander(points, tile - 1), np.eye(tile)[-1]]),
        "filter": np.vstack([polynomial.polyvander(points, size - 1) / divisors[:, None], np.eye(size)[-1]]),
        "patch": np.vstack([*interpolation, polynomial.polyfromroots(points)]),
    }
