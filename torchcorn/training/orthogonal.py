"""Orthogonalised gradients for convolution filters.

Neighbouring pixels and colours are nearly alike, so one direction fills a filter's gradient, and edges and texture are
learnt slowly. Bringing the gradient's singular values near 1 lets all directions learn at one pace.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

# The Newton-Schulz iteration of the Muon optimizer: each singular value s becomes a * s + b * s**3 + c * s**5.
_A, _B, _C = 3.4445, -4.775, 2.0315
_ROUNDS = 5
_EPSILON = 1e-7


def orthogonalise_gradients(parameters: Iterable[Tensor]) -> None:
    """Replace the gradient of each bank of 2D filters, taken as a matrix with a row for each filter."""
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and gradient.ndim == 4 and gradient.is_floating_point():
            gradient.copy_(_orthogonalised(gradient.flatten(1)).view(gradient.shape))


def _orthogonalised(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T  # The same result from smaller products.
    matrix = matrix / (matrix.norm() + _EPSILON)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), matrix, beta=_A)
    return matrix
