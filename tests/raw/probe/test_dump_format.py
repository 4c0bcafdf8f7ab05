"""Tests for format probing, called directly and through `rawdet inspect`."""

import shutil

import cv2
import numpy as np
import pytest
import tifffile
import yaml

from rawdet import RawError, read_frames, read_raw
from rawdet.raw.probe.dump_format import probe_dump_format
from rawdet.raw.probe.sensor_config import estimate_sensor_config
from rawdet.simulation.scenes import draw_scene
from tests.support.helpers import (
    BAYER_LAYOUTS,
    make_mosaic,
    run_cli,
    run_cli_expecting_error,
    write_dng,
)


def simulate_counts(seed=0, layout="RGGB", bits=12):
    """Return simulated 288×192 counts with a sensor's color cast and noise."""
    rng = np.random.default_rng(seed)
    rgb = (draw_scene(rng)[0] / 255) ** 2.2 * (0.5, 1, 0.6)
    linear = rgb[..., 1] if layout == "mono" else make_mosaic(rgb, layout)
    noisy = linear * 0.8 + 0.01 + rng.normal(0, 0.002, linear.shape)
    return (noisy.clip(0, 1) * (2**bits - 1)).astype("<u2")


def pack_mipi12(counts):
    even = counts[:, ::2]
    odd = counts[:, 1::2]
    return (
        np.stack([even >> 4, odd >> 4, even & 15 | (odd & 15) << 4], -1)
        .astype("u1")
        .reshape(len(even), -1)
    )


def pack_bitstream(counts, bits):
    stream = counts[..., None] >> np.arange(bits) & 1
    return np.packbits(stream.astype("u1").reshape(len(counts), -1), axis=1, bitorder="little")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["raw/mipi10_chart.raw", "scenes/room/exposure_00ff.raw", "scenes/room/exposure_0fff.raw"],
)
def test_inspect_draft_reads_real_dump(real_data, tmp_path, name):
    file = shutil.copy(real_data / name, tmp_path)
    expected = read_raw(real_data / name)
    run_cli("inspect", file, "--output", tmp_path / "draft")
    with pytest.raises(RawError, match="requires a sensor config"):
        read_raw(file)
    draft = yaml.safe_load((tmp_path / "draft/sensor.yaml").read_text())
    assert draft["packing"] == ("mipi10" if "mipi" in name else "uint8")
    assert np.array_equal(read_raw(file, draft).mosaic, expected.mosaic)
    assert (draft["layout"], draft["white"]) == (expected.layout, expected.white)


@pytest.mark.parametrize("layout", ["RGGB", "GBRG", "mono"])
@pytest.mark.parametrize(
    ("fields", "bits", "pack"),
    [
        ({"packing": "uint8"}, 8, lambda x: x.astype("u1")),
        ({"packing": "uint16"}, 10, lambda x: x),
        ({"packing": "uint16"}, 16, lambda x: x),
        ({"packing": "uint16", "byte_order": "big"}, 12, lambda x: x.astype(">u2")),
        ({"packing": "mipi12"}, 12, pack_mipi12),
        (
            {"packing": "mipi12", "stride": 448},
            12,
            lambda x: np.pad(pack_mipi12(x), ((0, 0), (0, 16))),
        ),
        ({"packing": "10p"}, 10, lambda x: pack_bitstream(x, 10)),
        ({"packing": "12p"}, 12, lambda x: pack_bitstream(x, 12)),
        ({"packing": "uint16", "offset": 100}, 12, lambda x: np.append(np.zeros(50, x.dtype), x)),
    ],
)
def test_probe_ranks_true_format_first(tmp_path, layout, fields, bits, pack):
    (tmp_path / "a.raw").write_bytes(
        pack(simulate_counts(len(layout) + bits, layout, bits)).tobytes()
    )
    best = probe_dump_format(tmp_path / "a.raw", 5)[0]
    assert best.to_sensor_config() == {"width": 288, "height": 192, **fields}


@pytest.mark.slow
@pytest.mark.parametrize("frame_count", [2, 3, 40])
def test_inspect_draft_splits_dump_into_frames(tmp_path, frame_count):
    frames = [np.roll(simulate_counts(), 2 * shift, 1) for shift in range(frame_count)]
    (tmp_path / "clip.raw").write_bytes(np.array(frames).tobytes())
    run_cli("inspect", tmp_path / "clip.raw", "--output", tmp_path / "draft")
    actual = list(read_frames(tmp_path / "clip.raw", tmp_path / "draft/sensor.yaml"))
    assert np.array_equal([frame.mosaic for frame in actual], frames)


@pytest.mark.parametrize("layout", [*BAYER_LAYOUTS, "mono"])
def test_inspect_draft_has_correct_green_positions(tmp_path, layout):
    tifffile.imwrite(tmp_path / "a.tif", simulate_counts(1, layout))
    run_cli("inspect", tmp_path / "a.tif", "--output", tmp_path / "draft")
    draft = yaml.safe_load((tmp_path / "draft/sensor.yaml").read_text())
    assert draft["layout"].replace("B", "R") == layout.replace("B", "R")
    assert draft["white"] == 4095 and (tmp_path / "draft/candidates.jpg").is_file()


def test_inspect_describes_readable_file(tmp_path, capsys):
    counts = np.full((100, 200), 500, np.uint16)
    counts[:10] = 4095
    run_cli("inspect", write_dng(tmp_path / "a.dng", counts, "GRBG", black=64))
    output = capsys.readouterr().out
    for phrase in ("200×100", "GRBG", "black 64, white 4095", "10.00% at white", "median 500"):
        assert phrase in output


def test_inspect_draft_is_not_written_to_search_path_or_over_edits(tmp_path):
    file = tmp_path / "a.raw"
    file.write_bytes(simulate_counts().tobytes())
    assert "sensor.yaml search path" in run_cli_expecting_error(
        "inspect", file, "--output", tmp_path
    )
    run_cli("inspect", file, "--output", tmp_path / "draft")
    (tmp_path / "draft/sensor.yaml").write_text("mine")
    assert "has changed" in run_cli_expecting_error("inspect", file, "--output", tmp_path / "draft")


@pytest.mark.parametrize(
    "data", [b"short", bytes(99_999), np.random.default_rng(0).bytes(99_840)], ids=len
)
def test_inspect_rejects_non_image_data(tmp_path, data):
    (tmp_path / "a.raw").write_bytes(data)
    assert "no size and packing" in run_cli_expecting_error(
        "inspect", tmp_path / "a.raw", "--output", tmp_path / "d"
    )


@pytest.mark.slow
def test_probe_finds_layout_and_frame_count_of_real_scenes(real_data, tmp_path):
    scenes = real_data / "scenes"
    drive_files = sorted(scenes.glob("drive/*.png"))
    gray_file = scenes / "pascalraw_grey/raw/2014_000004.png"
    for file, layout in (
        (scenes / "companded/street.tiff", "GRBG"),
        (drive_files[0], "GRBG"),
        (gray_file, "mono"),
    ):
        assert (
            estimate_sensor_config(cv2.imread(file, cv2.IMREAD_UNCHANGED), {})["layout"] == layout
        )
    (tmp_path / "a.raw").write_bytes(
        np.array([cv2.imread(file, 0) for file in drive_files[:5]]).tobytes()
    )
    best = probe_dump_format(tmp_path / "a.raw", 1)[0]
    assert (best.width, best.height, best.frame_count) == (1280, 960, 5)


@pytest.mark.slow
def test_probe_finds_format_and_layout_of_simulated_mosaics(real_data, tmp_path):
    for index, file in enumerate(sorted(real_data.glob("photos/images/*.jpg"))[:12]):
        rgb = (cv2.resize(cv2.imread(file), (320, 240))[..., ::-1] / 255) ** 2.2 * (0.5, 1, 0.6)
        counts = (make_mosaic(rgb) * 4000).astype("<u2")
        (tmp_path / f"{index}.raw").write_bytes(counts.tobytes())
        fields = probe_dump_format(tmp_path / f"{index}.raw", 1)[0].to_sensor_config()
        assert fields == {"width": 320, "height": 240, "packing": "uint16"}
        quads = (make_mosaic(rgb[::2, ::2]) * 4000).repeat(2, 0).repeat(2, 1)
        actual = [
            estimate_sensor_config(mosaic, {})["layout"]
            for mosaic in (counts, quads, 4000 * rgb[..., 1])
        ]
        assert [actual[0], actual[1][:4], actual[2]] == ["RGGB", "quad", "mono"]


@pytest.mark.parametrize("content", ["bytes", "four frames"])
def test_inspect_draft_reads_npy_buffer_or_stack(tmp_path, content):
    np.save(
        tmp_path / "a.npy",
        pack_mipi12(simulate_counts())
        if content == "bytes"
        else [simulate_counts(seed) for seed in range(4)],
    )
    run_cli("inspect", tmp_path / "a.npy", "--output", tmp_path / "draft")
    assert np.array_equal(
        next(read_frames(tmp_path / "a.npy", tmp_path / "draft/sensor.yaml")).mosaic,
        simulate_counts(),
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": "RGGB"}, "could be a layout"),
        ({"format": "SRGGB8"}, "rows of 288 uint16"),
        ({"format": "144x96-SRGGB12/RAW", "width": 144, "height": 96}, "rows of 288 uint16"),
    ],
)
def test_inspect_and_read_frames_reject_undersized_sensor_config(tmp_path, fields, message):
    (tmp_path / "a.raw").write_bytes(simulate_counts().tobytes())
    (tmp_path / "sensor.yaml").write_text(
        yaml.dump({"black": 0, "width": 288, "height": 192} | fields)
    )
    assert message in run_cli_expecting_error("inspect", tmp_path / "a.raw")
    with pytest.raises(RawError, match=message):
        list(read_frames(tmp_path / "a.raw"))


def test_inspect_rejects_concatenated_npy_arrays(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, simulate_counts())
        np.save(file, simulate_counts())
    assert "several arrays" in run_cli_expecting_error(
        "inspect", tmp_path / "a.npy", "--output", tmp_path / "d"
    )
