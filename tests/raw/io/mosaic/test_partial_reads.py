"""Reading one frame of a Fortran-order array or a compressed TIFF, without mapping the file."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

from rawdet import read_raw
from rawdet.raw.io.mosaic import npy

SENSOR = {"layout": "RGGB", "black": 0, "white": 4095}


@pytest.mark.parametrize("shape", [(40, 18, 22), (1, 40, 18, 22), (18, 22)])
def test_fortran_order_array_is_mapped_in_bounded_blocks(tmp_path, monkeypatch, shape):
    counts = np.random.default_rng(0).integers(4096, size=shape, dtype=np.uint16)
    np.save(tmp_path / "a.npy", np.asfortranarray(counts))
    mapped_sizes = []
    create_map = np.memmap

    def record_map(*arguments):
        block = create_map(*arguments)
        mapped_sizes.append(block.nbytes)
        return block

    monkeypatch.setattr(npy, "_MAX_MAPPED_BYTES", 500)
    monkeypatch.setattr(np, "memmap", record_map)
    frames = counts.reshape(-1, 18, 22)
    for index in {0, len(frames) // 2, len(frames) - 1}:
        frame = read_raw(f"{tmp_path}/a.npy#{index}", SENSOR)
        np.testing.assert_array_equal(frame.mosaic, frames[index])
    assert max(mapped_sizes) <= 500


@pytest.mark.parametrize("byte_order", ["<", ">"])
def test_lzw_page_is_read_without_the_rest_of_the_file(tmp_path, monkeypatch, byte_order):
    counts = np.random.default_rng(0).integers(4096, size=(5, 64, 96)).astype(f"{byte_order}u2")
    first_image, *other_images = map(Image.fromarray, counts)
    path = tmp_path / "a.tif"
    first_image.save(
        path, compression="tiff_lzw", strip_size=1000, save_all=True, append_images=other_images
    )
    with path.open("r+b") as file:
        file.truncate(2**31 + 1)  # sparse, and above the size of buffer that OpenCV accepts
    monkeypatch.delattr(np, "memmap")
    tracemalloc.start()
    try:
        frame = read_raw(f"{path}#3", SENSOR)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(frame.mosaic, counts[3])
