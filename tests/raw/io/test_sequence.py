"""Tests for multi-frame files and frame paths."""

import tracemalloc

import cv2
import numpy as np
import pytest
import rawpy
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from rawdet import RawError, read_frames, read_raw
from rawdet.detectors.inputs import open_input_frame
from rawdet.raw.cache import FrameCache
from rawdet.raw.io.camera.header import read_camera_header
from rawdet.raw.io.decoder_isolation import enable_decoder_stderr_filter
from rawdet.raw.io.frame_path import make_frame_path, split_frame_path
from rawdet.raw.io.mosaic import tiff as tiff_module
from rawdet.raw.io.sequence import list_frames
from rawdet.raw.resampling import InputSize
from tests.support.helpers import write_dng

SENSOR_WITHOUT_SIZE = {"layout": "RGGB", "black": 0, "white": 4095}
SENSOR = SENSOR_WITHOUT_SIZE | {
    "width": 48,
    "height": 32,
    "packing": "uint16",
    "first_axis": "frames",
}


def make_frames(frame_count):
    return np.random.default_rng(0).integers(0, 4096, (frame_count, 32, 48), np.uint16)


def write_pages(path, frames, **options):
    with tifffile.TiffWriter(path, bigtiff=True, byteorder=">") as tiff:
        for frame in frames:
            tiff.write(frame, **options)


WRITERS = {
    "a.raw": lambda path, frames: frames.tofile(path),
    "a.npy": np.save,
    "fortran_order.npy": lambda path, frames: np.save(path, np.asfortranarray(frames)),
    "stack.tif": lambda path, frames: tifffile.imwrite(path, frames, photometric="minisblack"),
    "imagej.tif": lambda path, frames: tifffile.imwrite(path, frames, imagej=True, truncate=True),
    "deflate.tif": lambda path, frames: write_pages(path, frames, compression="zlib"),
    "lzw.tif": lambda path, frames: cv2.imwritemulti(str(path), list(frames)),
}


def stack_mosaics(frames):
    return np.array([frame.mosaic for frame in frames])


@pytest.mark.parametrize("frame_count", [1, 3, 4, 7])
@pytest.mark.parametrize("name", WRITERS)
def test_frames_are_read_in_order_and_by_frame_path(tmp_path, name, frame_count):
    path = tmp_path / name
    WRITERS[name](path, make_frames(frame_count))
    (tmp_path / f"{path.stem}.sensor.yaml").write_text(str(SENSOR))
    np.testing.assert_array_equal(stack_mosaics(read_frames(path)), make_frames(frame_count))
    frame_paths, error_message = list_frames(path)
    expected = (
        [f"{path}#{index}" for index in range(frame_count)] if frame_count > 1 else [str(path)]
    )
    assert (list(map(str, frame_paths)), error_message) == (expected, None)
    np.testing.assert_array_equal(
        stack_mosaics(map(read_raw, frame_paths)), make_frames(frame_count)
    )
    np.testing.assert_array_equal(
        stack_mosaics(read_frames(f"{path}#0")), make_frames(frame_count)[:1]
    )
    with pytest.raises(RawError, match=f"no frame #{frame_count}"):
        read_raw(f"{path}#{frame_count}")
    if frame_count > 1:
        with pytest.raises(RawError, match=f"contains {frame_count} frames.*read_frames.*#N"):
            read_raw(path)


@pytest.mark.parametrize("name", ["a.raw", "a.npy", "imagej.tif", "deflate.tif", "lzw.tif"])
@pytest.mark.parametrize("frame_count", [2, 6])
def test_partial_last_frame_raises_after_complete_frames(tmp_path, name, frame_count):
    path = tmp_path / name
    WRITERS[name](path, make_frames(frame_count))
    path.write_bytes(path.read_bytes()[:-1000])
    frames = []
    with pytest.raises(RawError, match=f"{name}.*(partial|truncated)") as error_info:
        frames.extend(read_frames(path, SENSOR))
    np.testing.assert_array_equal(stack_mosaics(frames), make_frames(frame_count)[:-1])
    frame_paths, error_message = list_frames(path, SENSOR)
    assert (
        error_message == str(error_info.value)
        and error_info.value.position == len(frame_paths) == frame_count - 1
    )
    np.testing.assert_array_equal(
        read_raw(frame_paths[-1], SENSOR).mosaic, make_frames(frame_count)[-2]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.raw", "a.npy", "lzw.tif"])
def test_read_frames_memory_is_independent_of_frame_count(tmp_path, name):
    peaks = []
    for frame_count in (10, 10, 1000):
        WRITERS[name](tmp_path / name, make_frames(frame_count))
        tracemalloc.start()
        assert sum(1 for _ in read_frames(tmp_path / name, SENSOR)) == frame_count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + make_frames(1000).nbytes / (5 if name == "lzw.tif" else 20)


def test_tiff_page_index_is_cached_until_file_changes(tmp_path, monkeypatch):
    indexed_paths = []
    read_page_index = tiff_module._read_page_index
    monkeypatch.setattr(
        tiff_module,
        "_read_page_index",
        lambda path: indexed_paths.append(path) or read_page_index(path),
    )
    monkeypatch.setattr(tiff_module, "_TIMESTAMP_RESOLUTION_SECONDS", -1)
    for frame_count in (5, 6):
        path = tmp_path / "a.tif"
        WRITERS["lzw.tif"](path, make_frames(frame_count))
        frames = [
            read_raw(frame_path, SENSOR) for frame_path in list_frames(path, SENSOR).frame_paths
        ]
        np.testing.assert_array_equal(stack_mosaics(frames), make_frames(frame_count))
    assert len(indexed_paths) == 2


@pytest.mark.parametrize(("header", "padding"), [(b"16 bytes of head", 0), (b"", 32)])
def test_ambiguous_frame_stride_raises(tmp_path, header, padding):
    frame_bytes = [
        header + bytes(padding).join(row.tobytes() for row in frame) for frame in make_frames(3)
    ]
    (path := tmp_path / "a.raw").write_bytes(b"".join(frame_bytes))
    sensor = SENSOR | {"offset": len(header), "stride": 96 + padding}
    with pytest.raises(RawError, match=f"3 frames.*`frame_stride: {len(frame_bytes[0])}`"):
        next(read_frames(path, sensor))
    frames = read_frames(path, sensor | {"frame_stride": len(frame_bytes[0])})
    np.testing.assert_array_equal(stack_mosaics(frames), make_frames(3))


def test_dump_header_before_first_frame_only_is_skipped(tmp_path):
    (path := tmp_path / "a.raw").write_bytes(b"head" + make_frames(3).tobytes())
    np.testing.assert_array_equal(
        stack_mosaics(read_frames(path, SENSOR | {"offset": 4})), make_frames(3)
    )
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(RawError, match="`frame_stride: 3076`.*3072"):
        next(read_frames(path, SENSOR | {"offset": 4}))


@pytest.mark.parametrize(
    "write",
    [
        WRITERS["a.npy"],
        WRITERS["lzw.tif"],
        lambda path, frames: tifffile.imwrite(
            path, frames, photometric="rgb", planarconfig="separate"
        ),
    ],
)
def test_sensor_config_disambiguates_planes_from_frames(tmp_path, write):
    path = tmp_path / ("a.npy" if write is np.save else "a.tif")
    write(path, make_frames(4))
    with pytest.raises(RawError, match="`planes`.*`width: 48` and `height: 32`"):
        next(read_frames(path, SENSOR_WITHOUT_SIZE))
    frames = read_frames(path, SENSOR_WITHOUT_SIZE | {"width": 48, "height": 32})
    np.testing.assert_array_equal(stack_mosaics(frames), make_frames(4))
    for fields in ({"planes": "RGGB"}, {"width": 96, "height": 64}):
        (frame,) = read_frames(path, SENSOR_WITHOUT_SIZE | fields)
        np.testing.assert_array_equal(frame.mosaic[1::2, ::2], make_frames(4)[2])


@pytest.mark.parametrize("name", ["a.npy", "stack.tif", "last.npy", "last.tif", "lzw.tif"])
def test_read_frames_reads_sequence_of_planes(tmp_path, name):
    planes = np.stack([make_frames(3)[:, y::2, x::2] for y in (0, 1) for x in (0, 1)], 1)
    if name == "last.tif":
        tifffile.imwrite(tmp_path / name, planes.transpose(0, 2, 3, 1), photometric="rgb")
    elif name == "last.npy":
        np.save(tmp_path / name, planes.transpose(0, 2, 3, 1))
    else:
        WRITERS[name](tmp_path / name, planes.reshape(12, 16, 24) if name == "lzw.tif" else planes)
    frames = read_frames(tmp_path / name, SENSOR_WITHOUT_SIZE | {"planes": "RGGB"})
    np.testing.assert_array_equal(stack_mosaics(frames), make_frames(3))


def test_last_axis_is_not_read_as_frames(tmp_path):
    np.save(tmp_path / "a.npy", make_frames(9).transpose(1, 2, 0))
    with pytest.raises(RawError, match="last axis"):
        next(read_frames(tmp_path / "a.npy", SENSOR_WITHOUT_SIZE))
    tifffile.imwrite(tmp_path / "a.tif", make_frames(4).transpose(1, 2, 0), photometric="rgb")
    assert stack_mosaics(read_frames(tmp_path / "a.tif", SENSOR_WITHOUT_SIZE)).shape == (1, 64, 96)


def test_existing_file_takes_precedence_over_frame_path(tmp_path):
    path = tmp_path / "a.raw"
    make_frames(3).tofile(path)
    colliding_path = tmp_path / "a.raw#1"
    (make_frames(1) * 0).tofile(colliding_path)
    assert (
        split_frame_path(colliding_path) == (colliding_path, None)
        and not read_raw(colliding_path, SENSOR).mosaic.any()
    )
    assert split_frame_path(make_frame_path(path, 1)) == (path, 1)
    frames = [read_raw(frame_path, SENSOR) for frame_path in list_frames(path, SENSOR).frame_paths]
    np.testing.assert_array_equal(stack_mosaics(frames), make_frames(3))


def test_frame_path_is_accepted_as_path(tmp_path):
    cache = FrameCache(tmp_path / "cache", InputSize())
    path = tmp_path / "a.tif"
    for frames in (make_frames(3), make_frames(3)[::-1]):
        WRITERS["stack.tif"](path, frames)
        cached = [cache.get_frame(f"{path}#{index}", SENSOR) for index in (0, 1, 2, 0)]
        np.testing.assert_array_equal(stack_mosaics(cached), frames[[0, 1, 2, 0]])
    assert len(list(cache.directory.iterdir())) == 3
    assert read_camera_header(make_frame_path(path, 2)).is_grayscale_tiff
    with open_input_frame(f"{path}#2", SENSOR) as frame:
        np.testing.assert_array_equal(frame.mosaic, make_frames(3)[0])


def test_camera_file_is_listed_as_one_frame_without_decoding(tmp_path, monkeypatch):
    path = write_dng(tmp_path / "a.dng", make_frames(1)[0])
    for name in (path, f"{path}#0"):
        np.testing.assert_array_equal(stack_mosaics(read_frames(name)), make_frames(1))
    with pytest.raises(RawError, match="one frame.*#1"):
        read_raw(f"{path}#1")
    monkeypatch.setattr(rawpy, "RawPy", lambda: pytest.fail("opened"))
    for name in (path, path.rename(tmp_path / "a.bin"), tmp_path / "absent.raw"):
        assert list_frames(name, SENSOR) == ([name], None)


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
@given(st.integers(-250, 250), st.integers(0, 255), st.sampled_from([1, 1, 0.7, 0.01]))
def test_damaged_sequence_raises_only_raw_error(tmp_path, capfd, name, position, value, fraction):
    path = tmp_path / name
    WRITERS[name](path, make_frames(5))
    data = bytearray(path.read_bytes())
    data[position] = value
    path.write_bytes(data[: int(len(data) * fraction)])
    with enable_decoder_stderr_filter():
        frame_paths, _ = list_frames(path, SENSOR)
        try:
            assert len(list(read_frames(path, SENSOR))) == len(frame_paths)
        except RawError as error:
            assert name in str(error)
    assert capfd.readouterr().err == ""
