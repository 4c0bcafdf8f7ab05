"""Tests of the readers of pipes and ROS bags."""

import signal
import threading

import numpy as np
import pytest

from rawdet import RawError, Sensor, read_frames, read_raw
from rawdet.raw.io.streams.background_reader import BackgroundReader
from rawdet.raw.io.streams.pipe import PipeReader
from rawdet.raw.io.streams.rosbag import BagReader, is_bag
from rawdet.utils.signals import defer_stop_signals
from tests.support.streams import FIRST_STAMP_SECONDS, start_named_pipe, write_bag
from tests.support.video_clips import make_scene_counts


@pytest.fixture(scope="module")
def mosaics():
    return np.array([make_scene_counts(seed) for seed in range(3)])


def make_sensor(mosaics, **fields):
    height, width = mosaics[0].shape
    return Sensor(**{"format": "SRGGB12", "black": 0, "width": width, "height": height} | fields)


def pack_csi2_rows(mosaics, padding_bytes):
    """Pack 12-bit pixels as V4L2's SRGGB12P, with padding at the end of each row."""
    even = mosaics[..., ::2]
    odd = mosaics[..., 1::2]
    groups = np.stack([even >> 4, odd >> 4, (odd & 15) << 4 | even & 15], -1).astype(np.uint8)
    return np.pad(groups.reshape(*mosaics.shape[:2], -1), ((0, 0), (0, 0), (0, padding_bytes)))


def read_pipe(tmp_path, data, sensor):
    pipe = PipeReader(start_named_pipe(tmp_path / "camera", data), sensor)
    return [frame.decode().mosaic for frame in pipe], pipe.error_message


@pytest.mark.parametrize(
    ("stream_header_bytes", "header_bytes", "trailer_bytes"),
    [(0, 0, 0), (0, 0, 512), (0, 64, 0), (0, 64, 32), (100, 0, 0), (16, 0, 32)],
)
def test_pipe_reader_skips_padding_and_headers(
    mosaics, tmp_path, stream_header_bytes, header_bytes, trailer_bytes
):
    rows = pack_csi2_rows(mosaics, 32)
    frames = [bytes(header_bytes) + frame.tobytes() + bytes(trailer_bytes) for frame in rows]
    offset = stream_header_bytes + header_bytes
    sensor = make_sensor(
        mosaics,
        format="SRGGB12_CSI2P",
        stride=rows.shape[2],
        offset=offset,
        frame_stride=len(frames[0]) if offset or trailer_bytes else None,
    )
    data = bytes(stream_header_bytes) + b"".join(frames)
    actual, error_message = read_pipe(tmp_path, data, sensor)
    assert np.array_equal(actual, mosaics) and error_message is None
    (tmp_path / "clip.raw").write_bytes(data)
    assert np.array_equal([f.mosaic for f in read_frames(tmp_path / "clip.raw", sensor)], mosaics)


@pytest.mark.parametrize("padding_bytes", [4, 16, 48])
def test_pipe_reader_reports_missing_stride(mosaics, tmp_path, padding_bytes):
    rows = pack_csi2_rows(mosaics, padding_bytes)
    with pytest.raises(RawError, match=f"rows appear to be {rows.shape[2]} bytes apart"):
        read_pipe(tmp_path, rows.tobytes(), make_sensor(mosaics, format="SRGGB12_CSI2P"))


def test_pipe_reader_validates_stride_of_real_frames(real_file, tmp_path):
    mosaics = np.array([read_raw(real_file).mosaic[:1080, :1332]] * 2, "<u2")
    data = np.pad(mosaics, ((0, 0), (0, 0), (0, 12))).tobytes()
    with pytest.raises(RawError, match="rows appear to be 2688 bytes apart"):
        read_pipe(tmp_path, data, make_sensor(mosaics, format="SRGGB16"))
    actual, _ = read_pipe(tmp_path, data, make_sensor(mosaics, format="SRGGB16", stride=2688))
    assert np.array_equal(actual, mosaics)


@pytest.mark.parametrize(
    ("prefix", "message"),
    [
        (b"Setting pipeline to PAUSED ...\n", "pass -q"),
        (b"II*\0\x08\0\0\0", "give the file's path"),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03", "gzip"),
    ],
)
def test_pipe_reader_rejects_other_data(mosaics, tmp_path, prefix, message):
    with pytest.raises(RawError, match=message):
        read_pipe(tmp_path, prefix + mosaics.tobytes(), make_sensor(mosaics))


def test_pipe_reader_reports_empty_pipe_and_incomplete_config(mosaics, tmp_path):
    assert "closed before the first frame" in read_pipe(tmp_path, b"", make_sensor(mosaics))[1]
    with pytest.raises(RawError, match="requires `width`"):
        PipeReader(tmp_path / "camera", Sensor(format="SRGGB12", black=0))


def test_background_reader_reads_on_request_and_stops_on_deferred_signal():
    requested_indices = []
    release_event = threading.Event()

    def iterate_items():
        for index in range(2):
            requested_indices.append(index)
            yield index
        signal.raise_signal(signal.SIGINT)
        release_event.wait(60)

    with pytest.raises(KeyboardInterrupt), defer_stop_signals():
        for index in BackgroundReader(iterate_items()):
            release_event.wait(0.02)
            assert requested_indices[-1] == index
    release_event.set()


def read_bag(path, topic=None, config=None):
    if config:
        path.with_name("sensor.yaml").write_text(config)
    with BagReader(path, topic, None) as bag:
        # In reverse, since decoder threads request frames in any order.
        frames = [bag.read_frame(frame_path) for frame_path in reversed(bag.frame_paths)][::-1]
    return [frame.decode() for frame in frames], [frame.timestamp for frame in frames]


@pytest.mark.parametrize(
    ("name", "storage", "file_name", "dtype"),
    [
        ("drive.bag", None, "", ">u2"),
        ("drive", "MCAP", "", "<u2"),
        ("drive", "MCAP", "drive.mcap", ">u2"),
        ("drive", "SQLITE3", "", ">u2"),
        ("drive", "SQLITE3", "drive.db3", "<u2"),
    ],
)
def test_bag_reader_decodes_each_storage(mosaics, tmp_path, name, storage, file_name, dtype):
    path = write_bag(tmp_path / name, mosaics.astype(dtype), padding=6, storage=storage) / file_name
    assert is_bag(path) and not is_bag(tmp_path)
    frames, timestamps = read_bag(path, config="black: 64\nwhite: 4095")
    assert np.array_equal([frame.mosaic for frame in frames], mosaics)
    assert (frames[0].black[0], frames[0].white) == (64, 4095)
    assert timestamps == [FIRST_STAMP_SECONDS + index / 4 for index in range(3)]


@pytest.mark.parametrize(
    ("encoding", "config", "layout"),
    [
        ("bayer_grbg8", None, "GRBG"),
        ("bayer_bggr8", "format: bayer_bggr8\nblack: 0", "BGGR"),
        ("mono8", None, "mono"),
        ("mono8", "layout: GBRG", "GBRG"),
        ("8UC1", "Layout: GBRG", "GBRG"),
    ],
)
def test_bag_reader_takes_layout_from_encoding_or_config(
    mosaics, tmp_path, encoding, config, layout
):
    counts = (mosaics[0] >> 4).astype(np.uint8)
    (frame,), _ = read_bag(write_bag(tmp_path / "drive", [counts], encoding), "raw", config)
    expected = read_raw(counts, Sensor(layout, 0, 255))
    assert np.array_equal(frame.mosaic, expected.mosaic)
    assert (frame.window, frame.layout, frame.white) == (expected.window, layout, 255)


@pytest.mark.parametrize(
    ("encoding", "topic", "config", "message"),
    [
        ("mono16", "/rear", None, "has no topic /rear; .* are /left, /right"),
        ("mono16", None, None, "/left, /right; select one with --topic"),
        ("yuv422", "/left", None, "/left has the unsupported encoding 'yuv422'"),
        ("16UC1", "/left", None, "requires sensor `layout`"),
        ("bayer_rggb16", "/left", None, "bit depth is unknown"),
        ("bayer_rggb16", "/left", "layout: BGGR", "but sensor `layout` is BGGR"),
        ("bayer_rggb16", "/left", "width: 64", "but sensor `width` and `height`"),
    ],
)
def test_bag_reader_names_cause_of_error(mosaics, tmp_path, encoding, topic, config, message):
    path = write_bag(tmp_path / "drive", mosaics[:1], encoding, ("/left", "/right"))
    with pytest.raises(RawError, match=message):
        read_bag(path, topic, config)


def test_bag_reader_reports_truncated_bag(mosaics, tmp_path):
    path = write_bag(tmp_path / "drive.bag", mosaics)
    path.write_bytes(path.read_bytes()[:10_000])
    with pytest.raises(RawError, match=r"drive.bag: cannot be read as a ROS bag \(.+\).*reindex"):
        read_bag(path)


def test_bag_reader_reports_interrupted_ros2_recording(mosaics, tmp_path):
    path = write_bag(tmp_path / "drive", mosaics)
    assert is_bag(path / "metadata.yaml")
    assert len(read_bag(path / "metadata.yaml", config="white: 4095")[0]) == 3
    (path / "metadata.yaml").unlink()
    assert is_bag(path)
    with pytest.raises(RawError, match="without metadata.yaml.*ros2 bag reindex"):
        read_bag(path)
    (storage_path,) = path.glob("*.mcap")
    storage_path.write_bytes(storage_path.read_bytes()[:5000])
    with pytest.raises(RawError, match="mcap recover"):
        read_bag(storage_path)
    (path / "frame.dng").touch()
    assert not is_bag(path)
