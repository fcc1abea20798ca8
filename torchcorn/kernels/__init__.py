"""Fast CPU operators for float32 tensors, and `accelerate`, which puts a module on them. See docs/kernels.md.

The modules under `native` import numba, so they are imported on first use. The rest need only torch.
"""
