"""The kernels among threads, child processes, caches and other CPUs."""

import ctypes
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torchcorn
from tests.kernels.references import leaves, noise
from torchcorn.kernels.conv import conv_block
from torchcorn.kernels.native.base import target
from torchcorn.kernels.threads import count_parts, run_parts

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and mprotect")


def python(*arguments, cwd=Path(__file__).parents[2], **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def two_blocks(tensors):
    images, first, second = tensors[0], *leaves(tensors[1:])
    output = conv_block(conv_block(images, first, relu=True, pool="same"), second, relu=True, pool="same")
    return output.detach(), *torch.autograd.grad(output.square().sum(), (first, second))


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    return noise(9, 3, 40, 40), noise(32, 3, 5, 5), noise(32, 32, 5, 5)


def test_the_same_bits_every_time_and_from_several_threads_at_once(tensors, threads):
    threads(2)
    expected = two_blocks(tensors)
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(two_blocks, [tensors] * 9):
            assert all(map(torch.equal, found, expected))


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_in_forked_loader_workers(tensors, threads):
    threads(2)
    expected = two_blocks(tensors)[0]
    loader = torch.utils.data.DataLoader(
        [tensors], batch_size=None, collate_fn=two_blocks, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    assert torch.equal(next(iter(loader))[0], expected)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_work_goes_to_as_many_threads_as_torch_has(count, threads):
    threads(count)
    seen = {}
    task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(
        lambda first, last, job: seen.update({(first, last): threading.get_ident()})
    )
    run_parts(count_parts(100), ctypes.cast(task, ctypes.c_void_p).value, b"")
    assert len(seen) == len(set(seen.values())) == count


def test_the_blocking_follows_the_target():
    assert target.blocking_for("x86_64-unknown-linux-gnu", "+avx,+avx2,+avx512f") == target.AVX512
    assert target.blocking_for("x86_64-pc-windows-msvc", "+avx,+avx2,-avx512f") == target.AVX2
    assert target.blocking_for("arm64-apple-darwin", "") == target.NEON
    assert target.blocking_for("x86_64-unknown-linux-gnu", "") == target.GENERIC


@posix_only
def test_no_access_leaves_a_buffer():
    assert python("-m", "tests.kernels.guarded").split() == [*map(str, target.BLOCKING)]


@posix_only
@pytest.mark.parametrize(
    ("blocking", "environment"),
    [
        pytest.param("AVX512", {}, marks=pytest.mark.slow),
        pytest.param("AVX2", {}, marks=pytest.mark.slow),
        pytest.param("NEON", {"NUMBA_CPU_NAME": "generic"}, marks=pytest.mark.slow),
        pytest.param("GENERIC", {"NUMBA_CPU_NAME": "generic"}, marks=pytest.mark.slow),
    ],
)
def test_other_blockings_are_right_and_in_bounds(blocking, environment):
    printed = python("-m", "tests.kernels.guarded", blocking, **environment)
    assert printed.split() == [*map(str, getattr(target, blocking))]


FIRST_USE = """
import logging, sys, torch
from torchcorn.kernels.pool import max_pool
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
print(max_pool(torch.ones(1, 16, 2, 2), 2, 2).sum().item())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache folder by XDG_CACHE_HOME")
def test_compiles_once_from_a_read_only_install_and_again_when_a_helper_changes(tmp_path):
    shutil.copytree(
        Path(torchcorn.__file__).parent, tmp_path / "torchcorn", ignore=shutil.ignore_patterns("__pycache__")
    )
    native = tmp_path / "torchcorn/kernels/native"
    (native / "__pycache__").touch()  # Unlike a permission, a file in the way also stops the superuser.

    def first_use():
        return python("-c", FIRST_USE, cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path / "cache"), NUMBA_CACHE_DIR="")

    assert "Compiling" in first_use()
    assert first_use() == "16.0\n"
    with (native / "base/simd.py").open("a") as file:
        file.write("# changed\n")
    assert "Compiling" in first_use()


CACHE_MISHAPS = """
import logging, os, pathlib, resource, sys, torch
from torchcorn.kernels.native import pooling
from torchcorn.kernels.pool import max_pool
logging.basicConfig(level=logging.INFO, stream=sys.stdout)

def use():
    vars(pooling.forward).pop("_addresses", None)
    print(max_pool(torch.ones(1, 16, 2, 2), 2, 2).sum().item())

use()
(path,) = pathlib.Path(os.environ["NUMBA_CACHE_DIR"]).rglob("*.nbc")
whole = path.read_bytes()
for damaged in (b"", whole[: len(whole) // 2], whole[:3000] + bytes(500) + whole[3500:]):
    path.write_bytes(damaged)
    use()
use()
path.unlink()
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
use()
print(len([*path.parent.iterdir()]))
"""


@posix_only
def test_a_damaged_cache_is_mended_and_a_full_one_is_done_without(tmp_path):
    words = [line.split()[0] for line in python("-c", CACHE_MISHAPS, NUMBA_CACHE_DIR=str(tmp_path)).splitlines()]
    compiled = ["INFO:torchcorn.kernels.native.base.jit:Compiling", "16.0"]
    assert words == [*compiled * 4, "16.0", *compiled, "0"]


def test_with_compiling_switched_off_stock_torch_does_the_work():
    script = """
import torch
from tests.kernels.test_accelerate import Small, accelerate, images
from torchcorn.kernels.conv import conv_block
model, x = Small(), images()
assert torch.equal(conv_block(x, model.conv.weight, model.conv.bias), model.conv(x))
assert torch.equal(accelerate(model, "fused")(x), model(x))
"""
    python("-c", script, NUMBA_DISABLE_JIT="1")


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["tensorflow, torch", "torch, tensorflow"])
def test_beside_tensorflow(imports):
    pytest.importorskip("tensorflow")
    script = "from tests.kernels.references import run_check; run_check('conv', 0); print(tensorflow.add(1, 2).numpy())"
    assert python("-c", f"import {imports}; {script}") == "3\n"
