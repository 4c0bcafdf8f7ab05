"""Tests that a dump's pixels are validated against its size and byte order."""

import cv2
import numpy as np
import pytest

from rawdet import RawError, read_frames, read_raw
from rawdet.raw.io.sequence import list_frames
from rawdet.raw.probe.dump_format import probe_dump_format
from tests.support.helpers import make_mosaic

SENSOR = {"format": "SRGGB16", "black": 0, "width": 384, "height": 288}


def simulate_frames(frame_count, gains=(0.5, 1, 0.6), exposure=1.0):
    rng = np.random.default_rng(0)
    scene = cv2.resize(rng.uniform(2000, 50_000, (12, 16)), (384, 288))
    mosaic = make_mosaic(scene[..., None] * gains) * exposure
    counts = rng.normal(3200 + mosaic, 40, (frame_count, 288, 384))
    return counts.clip(0, 65535).astype("<u2")


@pytest.mark.parametrize("gains", [(0.5, 1, 0.6), (1, 1, 1)], ids=["color", "gray"])
@pytest.mark.parametrize(
    ("frame_count", "width", "height"),
    [(1, 288, 384), (1, 128, 96), (1, 192, 144), (4, 768, 288), (4, 384, 384), (4, 384, 576)],
)
def test_wrong_dump_size_raises(tmp_path, gains, frame_count, width, height):
    simulate_frames(frame_count, gains).tofile(path := tmp_path / "a.raw")
    sensor = SENSOR | {"width": width, "height": height}
    with pytest.raises(
        RawError, match=f"{width}×{height}.*`frame_stride: {2 * width * height}`.*stereo"
    ):
        read_raw(f"{path}#0", sensor)
    assert not list_frames(path, sensor).frame_paths
    frame = read_raw(f"{path}#0", sensor | {"frame_stride": 2 * width * height})
    assert frame.sensor_size == (height, width)


@pytest.mark.parametrize("gains", [(1, 1, 0.2), (1, 1, 1)], ids=["tungsten", "gray"])
@pytest.mark.parametrize("exposure", [0, 0.002, 1, 4, 1000])
def test_correct_dump_size_is_accepted_at_any_exposure(tmp_path, gains, exposure):
    counts = simulate_frames(2, gains, exposure)
    counts.tofile(tmp_path / "a.raw")
    frames = read_frames(tmp_path / "a.raw", SENSOR)
    np.testing.assert_array_equal([frame.mosaic for frame in frames], counts)


@pytest.mark.parametrize("exposure", [0, 1])
def test_swapped_bytes_raise_until_byte_order_is_set(exposure):
    (counts,) = simulate_frames(1, exposure=exposure)
    for source in (counts.byteswap().tobytes(), counts.byteswap()):
        with pytest.raises(RawError, match="`byte_order: big`"):
            read_raw(source, SENSOR)
    frame = read_raw(counts.byteswap().tobytes(), SENSOR | {"byte_order": "big"})
    np.testing.assert_array_equal(frame.mosaic, counts)


@pytest.mark.parametrize("padding_bits", [4, 6, 8])
def test_left_aligned_counts_are_accepted(padding_bits):
    counts = simulate_frames(1)[0] >> padding_bits << padding_bits
    frame = read_raw(counts.tobytes(), SENSOR | {"format": "RG10", "white": 65535})
    np.testing.assert_array_equal(frame.mosaic, counts)


def test_dump_is_not_memory_mapped(tmp_path, monkeypatch):
    simulate_frames(2).tofile(path := tmp_path / "a.raw")
    monkeypatch.setattr("mmap.mmap", lambda *_args, **_kwargs: pytest.fail("memory-mapped"))
    assert len(list_frames(path, SENSOR).frame_paths) == 2
    assert probe_dump_format(path, 1)[0].frame_count == 2


@pytest.mark.slow
def test_real_frames_are_accepted_as_dumps(real_data):
    for pattern in ("drive/*.png", "noisy/*.tiff", "companded/*.tiff", "pascalraw_grey/raw/*.png"):
        for file in sorted((real_data / "scenes").glob(pattern))[:3]:
            counts = cv2.imread(file, cv2.IMREAD_UNCHANGED).astype("<u2")
            height, width = counts.shape
            frame = read_raw(counts.tobytes(), SENSOR | {"width": width, "height": height})
            assert frame.sensor_size == (height, width)


@pytest.mark.parametrize("zero_row_count", [1, 2])
def test_dark_dump_with_embedded_rows_is_accepted(real_data, zero_row_count):
    counts = read_raw(real_data / "raw/raspberrypi_dark.dng").mosaic[:480, :640].astype("<u2")
    counts[:zero_row_count] = 0
    frame = read_raw(counts.tobytes(), SENSOR | {"width": 640, "height": 480})
    np.testing.assert_array_equal(frame.mosaic, counts)


def pack_counts(counts, packing):
    """Pack 12-bit `counts` in pairs, as the CSI-2, GenICam and GigE Vision standards specify."""
    first, second = counts.reshape(-1, 2).T
    low_bits = first & 15 | (second & 15) << 4
    groups = {
        "mipi12": (first >> 4, second >> 4, low_bits),
        "12p": (first & 255, first >> 8 | (second & 15) << 4, second >> 4),
        "12Packed": (first >> 4, low_bits, second >> 4),
    }
    return np.stack(groups[packing], 1).astype(np.uint8).ravel()


@pytest.mark.parametrize("exposure", [0, 0.002, 1, 4])
@pytest.mark.parametrize("stored_packing", ["mipi12", "12p", "12Packed"])
def test_wrong_packing_of_the_same_size_raises(stored_packing, exposure):
    counts = simulate_frames(1, exposure=exposure)[0] >> 4
    data = pack_counts(counts, stored_packing)
    sensor = {"layout": "RGGB", "black": 0, "white": 4095, "width": 384, "height": 288}
    frame = read_raw(data, sensor | {"packing": stored_packing})
    np.testing.assert_array_equal(frame.mosaic, counts)
    if exposure <= 1:  # clipped pixels are equal in every packing
        for packing in {"mipi12", "12p", "12Packed"} - {stored_packing}:
            with pytest.raises(RawError, match=f"with the packing {stored_packing},"):
                read_raw(data, sensor | {"packing": packing})


def test_black_far_above_every_pixel_raises():
    counts = simulate_frames(1, exposure=0)[0]
    with pytest.raises(RawError, match=r"values reach only 2\d\d, but sensor `black` is 3200"):
        read_raw(counts >> 4, SENSOR | {"black": 3200})
    assert read_raw(counts, SENSOR | {"black": 3400}).black[0] == 3400
    assert not read_raw(0 * counts, SENSOR | {"black": 3200}).mosaic.any()
