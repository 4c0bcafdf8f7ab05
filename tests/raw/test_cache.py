"""The on-disk frame cache: reuse, invalidation and recovery from corruption."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import rawpy

from rawdet import downsample, read_raw
from rawdet.raw import cache as cache_module
from rawdet.raw.cache import FrameCache
from rawdet.raw.io.reader import open_raw
from rawdet.raw.resampling import InputSize
from tests.support.helpers import write_dng

PIXELS = np.random.default_rng(0).integers(0, 4096, (64, 64))


@pytest.fixture
def cache(tmp_path):
    return FrameCache(tmp_path / "cache", InputSize(2))


@pytest.fixture
def dng_path(tmp_path):
    return write_dng(tmp_path / "a.dng", PIXELS, "GBRG", black=[1, 2, 3, 4])


def test_get_frame_decodes_once(cache, dng_path, monkeypatch):
    expected = downsample(read_raw(dng_path), 2)
    decoded = cache.get_frame(dng_path)
    monkeypatch.setattr("rawdet.raw.resampling.open_raw", None)
    cached = cache.get_frame(dng_path)
    np.testing.assert_array_equal(cached.linear(), expected.linear())
    assert (cached.window, cached.noise) == (expected.window, decoded.noise)


def test_get_frame_detects_edit_with_same_size_and_mtime(cache, dng_path):
    original_stat = dng_path.stat()
    cache.get_frame(dng_path)
    write_dng(dng_path, PIXELS * 0 + 7, "GBRG", black=[1, 2, 3, 4])
    os.utime(dng_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert (cache.get_frame(dng_path).mosaic == 7).all()
    assert len(list(cache.directory.iterdir())) == 1


def test_get_frame_detects_changed_sensor_config(cache, tmp_path):
    np.save(tmp_path / "a.npy", PIXELS)
    for white in (4095, 8191):
        (tmp_path / "sensor.yaml").write_text(f"{{layout: RGGB, black: 0, white: {white}}}")
        assert cache.get_frame(tmp_path / "a.npy").white == white


@pytest.fixture
def decode_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "rawdet.raw.resampling.open_raw",
        lambda *arguments: calls.append(arguments) or open_raw(*arguments),
    )
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("corruption", ["flip", "truncate"])
def test_corrupt_entry_is_rebuilt(cache, dng_path, decode_calls, corruption):
    expected = cache.get_frame(dng_path)
    (entry_path,) = cache.directory.iterdir()
    intact_bytes = entry_path.read_bytes()
    header_size = len(intact_bytes) - expected.mosaic.nbytes
    positions = [*range(0, header_size, 3), header_size, -1]
    for position in positions:
        flipped_bytes = bytearray(intact_bytes)
        flipped_bytes[position] ^= 1
        entry_path.write_bytes(flipped_bytes if corruption == "flip" else intact_bytes[:position])
        decode_calls.clear()
        for _ in range(2):  # the second call reads the rebuilt entry
            np.testing.assert_array_equal(cache.get_frame(dng_path).linear(), expected.linear())
            assert len(decode_calls) == 1, position


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", ">u4", "<f4"])
def test_entry_round_trips_strided_pixels(tmp_path, dtype):
    pixels = (PIXELS % 256).astype(dtype)[::2, ::-1]
    cache_module._write_entry(tmp_path / "a.frame", "source", (pixels, {"white": 255}))
    actual, attributes = cache_module._read_entry(tmp_path / "a.frame", "source")
    np.testing.assert_array_equal(actual, pixels)
    assert actual.dtype.name == pixels.dtype.name
    assert actual.flags.writeable
    assert attributes == {"white": 255}


def test_entry_has_default_permissions(cache, dng_path):
    cache.get_frame(dng_path)
    (entry_path,) = cache.directory.iterdir()
    assert entry_path.stat().st_mode == dng_path.stat().st_mode


def test_concurrent_readers_create_one_entry(cache, dng_path):
    with ThreadPoolExecutor(8) as pool:
        frames = list(pool.map(cache.get_frame, [dng_path] * 32))
    assert all((frame.mosaic == frames[0].mosaic).all() for frame in frames)
    assert len(list(cache.directory.iterdir())) == 1


def test_get_frame_falls_back_to_decoding_if_cache_is_unwritable(dng_path):
    frame = FrameCache(dng_path / "cache", InputSize(2)).get_frame(dng_path)
    np.testing.assert_array_equal(frame.mosaic, downsample(read_raw(dng_path), 2).mosaic)


def test_get_frame_preserves_camera_crops(cache, tmp_path):
    tags = [(50719, "I", 2, (2, 4)), (50720, "I", 2, (60, 56))]  # DefaultCropOrigin and Size
    dng_path = write_dng(tmp_path / "a.dng", PIXELS, tags=tags)
    assert [cache.get_frame(dng_path).camera_crops for _ in range(2)] == [((2, 4, 62, 60),)] * 2


def test_get_frame_detects_changed_decoder(cache, dng_path, decode_calls, monkeypatch, tmp_path):
    cache.get_frame(dng_path)
    package_directory = shutil.copytree(Path(cache_module.__file__).parent, tmp_path / "raw")
    monkeypatch.setattr(cache_module, "__file__", str(package_directory / "cache.py"))
    uncached_function = cache_module.compute_decoder_fingerprint.__wrapped__
    monkeypatch.setattr(cache_module, "compute_decoder_fingerprint", uncached_function)

    def count_decodes():
        decode_calls.clear()
        cache.get_frame(dng_path)
        return len(decode_calls)

    assert count_decodes() == 0  # an identical copy of the source has the same fingerprint

    # Every module of the sub-packages counts, however deeply it is nested.
    module_paths = [
        Path(directory, name)
        for directory, _, names in os.walk(package_directory)
        for name in names
        if name.endswith(".py")
    ]
    assert package_directory / "io/camera/libraw.py" in module_paths
    for module_path in module_paths:
        module_path.write_bytes(module_path.read_bytes() + b"# edited\n")
        assert count_decodes() == 1, module_path

    monkeypatch.setattr(rawpy, "libraw_version", (9, 0, 0))
    assert count_decodes() == 1
    assert len(list(cache.directory.iterdir())) == 1
