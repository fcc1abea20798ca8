"""Orthogonalised gradients, against the singular value decomposition."""

import pytest
import torch

from torchcorn.training.optimizer import orthogonalise_gradients


def orthogonalised(gradient):
    parameter = torch.zeros_like(gradient)
    parameter.grad = gradient.clone()
    orthogonalise_gradients([parameter, torch.zeros(1, 1, 1, 1)])
    return parameter.grad


@pytest.mark.parametrize("shape", [(8, 3, 3, 3), (32, 1, 3, 3)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_directions_stay_and_their_sizes_become_alike(shape, layout):
    noise = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, sizes, right = torch.linalg.svd(noise.flatten(1), full_matrices=False)
    gradient = (left * torch.logspace(3, 1, len(sizes), dtype=torch.float64) @ right).view(shape)
    found = left.T @ orthogonalised(gradient.contiguous(memory_format=layout)).flatten(1) @ right.T
    torch.testing.assert_close(found, found.diag().diag())
    assert 0.6 < found.diag().min() < found.diag().max() < 1.3


@pytest.mark.parametrize("gradient", [torch.zeros(4, 3, 3, 3), torch.arange(6.0).view(2, 3), torch.arange(3.0)])
def test_zeros_and_other_layers_are_left_alone(gradient):
    assert torch.equal(orthogonalised(gradient), gradient)
