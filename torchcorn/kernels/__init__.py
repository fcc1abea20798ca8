"""Fast CPU operators for float32 tensors. They know tensors and nothing else; docs/kernels.md has the design.

The modules at this level need only torch. Those under `native` import numba, so they are imported on first use.
"""
