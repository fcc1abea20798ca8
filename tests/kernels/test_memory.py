import tracemalloc

from torchcorn.kernels import memory


def test_a_block_is_used_again_only_when_its_last_view_is_gone():
    images = memory.empty_images(3, 16, 31, 33)
    address, view = images.data_ptr(), images[1:].detach()
    del images
    other = memory.empty_images(3, 16, 31, 33)
    assert other.data_ptr() != address
    del view
    assert memory.empty_images(3, 16, 31, 33).data_ptr() == address


def test_ever_changing_sizes_do_not_pile_up():
    tracemalloc.start()
    for extra in range(100):
        memory.empty(4_000_000 + extra)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 16e6 < held < 270e6
