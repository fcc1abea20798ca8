"""The kernels among threads, child processes, caches and other CPUs."""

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
from torchcorn.kernels.native import target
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
    run_parts(count_parts(100), lambda part: seen.update({part: threading.get_ident()}))
    assert len(seen) == len(set(seen.values())) == count


def test_an_error_on_another_thread_reaches_the_caller(threads):
    threads(2)
    with pytest.raises(ZeroDivisionError):
        run_parts(2, lambda part: 1 / (part - 1))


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
        ("AVX512", {}),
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
    with (native / "simd.py").open("a") as file:
        file.write("# changed\n")
    assert "Compiling" in first_use()


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["tensorflow, torch", "torch, tensorflow"])
def test_beside_tensorflow(imports):
    pytest.importorskip("tensorflow")
    script = "from tests.kernels.references import run_check; run_check('conv', 0); print(tensorflow.add(1, 2).numpy())"
    assert python("-c", f"import {imports}; {script}") == "3\n"
