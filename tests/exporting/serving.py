"""Exports as their users run them, with no help from torchcorn."""

import warnings

import onnxruntime
import torch

FORMATS = ["torchscript", "pt2", "onnx"]


def served(path, device="cpu"):
    if ".onnx" in path.name:
        session = onnxruntime.InferenceSession(path)
        return lambda images: torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0])
    with warnings.catch_warnings(action="ignore"):
        if path.suffix != ".pt2":
            return torch.jit.load(path).to(device)
        from torch.export.passes import move_to_device_pass

        return move_to_device_pass(torch.export.load(path), device).module()


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(1))


def assert_near(outputs, expected, tolerance=1e-4):
    """Within `tolerance` of the largest output."""
    bound = tolerance * float(expected.abs().max())
    torch.testing.assert_close(outputs.cpu().double(), expected.double(), rtol=0, atol=bound)
