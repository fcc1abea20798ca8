"""How many floats a register holds, and how the matrix kernel fills the registers, on the CPU numba compiles for."""

from typing import NamedTuple

from numba.core.registry import cpu_target


class Blocking(NamedTuple):
    """The matrix kernel keeps six rows of `strip` sums in registers of `lanes` floats. Any blocking runs on any CPU."""

    lanes: int
    strip: int

    @property
    def has_masks(self) -> bool:
        """Whether part of a vector is read or written as fast as a whole one."""
        return self == AVX512


AVX512 = Blocking(lanes=16, strip=32)  # 12 of 32 registers; a wider strip would pad 32 filters to 64
AVX2 = Blocking(lanes=8, strip=16)  # 12 of 16
NEON = Blocking(lanes=4, strip=16)  # 24 of 32
GENERIC = Blocking(lanes=4, strip=8)  # 12 of 16


def blocking_for(triple: str, features: str) -> Blocking:
    """Choose from an LLVM target triple and its comma-separated features."""
    if triple.startswith(("aarch64", "arm64")):
        return NEON
    if "+avx512f" in features.split(","):
        return AVX512
    return AVX2 if "+avx" in features.split(",") else GENERIC


_triple, _, _features = cpu_target.target_context.codegen().magic_tuple()
BLOCKING = blocking_for(_triple, _features)
