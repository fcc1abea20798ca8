import random
import tracemalloc

import torch

from torchcorn.kernels import memory
from torchcorn.kernels.accelerate import accelerate


def test_a_block_is_used_again_only_when_its_last_view_is_gone():
    images = memory.empty_images(3, 16, 31, 33)
    address, view = images.data_ptr(), images[1:].detach()
    del images
    other = memory.empty_images(3, 16, 31, 33)
    assert other.data_ptr() != address
    del view
    assert memory.empty_images(3, 16, 31, 33).data_ptr() == address


def test_tensors_never_overlap_and_freed_gaps_join():
    memory.release()
    pick, held = random.Random(0), {}
    start = memory.empty(1 << 20).data_ptr()
    for stamp in range(400):
        held[stamp] = memory.empty(pick.randrange(1 << 14, 1 << 17)).fill_(stamp)
        if len(held) > 20:
            gone = pick.choice([*held])
            assert (held.pop(gone) == gone).all()
    assert max(tensor.data_ptr() for tensor in held.values()) - start < 30 * 4 << 17
    held.clear()
    assert memory.empty(60_000_000).data_ptr() == start


def test_ever_growing_sizes_do_not_pile_up_and_memory_goes_with_the_module():
    memory.release()
    tracemalloc.start()
    model = accelerate(torch.nn.Identity(), "fused")
    for extra in range(5):
        memory.empty(80_000_000 + 1000 * extra)
    assert 320e6 < tracemalloc.get_traced_memory()[0] < 330e6
    del model
    assert tracemalloc.get_traced_memory()[0] < 1e6
    tracemalloc.stop()
