"""`rawdet inspect`: describe a RAW file or a dataset, or draft a mosaic file's sensor config."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rawdet.commands.levels import compute_clipped_fraction, format_levels
from rawdet.labels.error_summary import summarize_messages
from rawdet.labels.label_set import TAGS_KEY, LabelSet
from rawdet.labels.splits import find_existing_splits, resolve_splits
from rawdet.raw.bayer import downsample
from rawdet.raw.cfa import RGB_LAYOUT
from rawdet.raw.frame import RawFrame
from rawdet.raw.io.frame_path import split_frame_path
from rawdet.raw.io.mosaic.planes import ThreeChannelError, interleave_planes
from rawdet.raw.io.mosaic.reader import (
    build_frame_from_array,
    is_headerless,
    open_mosaic_file,
    read_stored_frame,
)
from rawdet.raw.io.reader import read_raw
from rawdet.raw.io.sequence import list_frames
from rawdet.raw.noise import measure_noise
from rawdet.raw.preview import render_preview
from rawdet.raw.probe.dump_format import DumpFormatCandidate, probe_dump_format, probe_row_packing
from rawdet.raw.probe.sensor_config import (
    estimate_sensor_config,
    format_sensor_draft,
    list_candidate_layouts,
)
from rawdet.raw.sensor.config import SensorLike, list_sensor_config_paths, load_sensor
from rawdet.report.drawing import make_image_grid, resize_to_fit, save_image
from rawdet.report.tables import format_text_table
from rawdet.utils.errors import RawError
from rawdet.utils.iterables import join_truncated
from rawdet.utils.output_directory import OutputDirectory

DRAFT_FILE_NAME = "sensor.yaml"
CANDIDATES_FILE_NAME = "candidates.jpg"

_MAX_CANDIDATES = 5
_MAX_LISTED_COUNTS = 12
_CELL_SIZE = (240, 320)  # (height, width) of a thumbnail
# A sensor config requires these keys, but they do not affect how the counts are decoded.
_PLACEHOLDER_SENSOR_CONFIG = {"layout": "RGGB", "black": 0, "white": 1}


def describe_file(path: Path, sensor: SensorLike | None = None) -> tuple[str, str | None]:
    """Describe a file and its first frame.

    Args:
        path: A RAW file or a frame path.
        sensor: The sensor config, if it is a mosaic file.

    Returns:
        The text to print, and an error message if the last frame is partial.
    """
    frame_paths, error_message = list_frames(path, sensor)
    if not frame_paths:
        raise RawError(str(error_message))
    frame = read_raw(frame_paths[0], sensor)
    height, width = frame.sensor_size
    shot_noise, read_noise = frame.noise or measure_noise(frame)
    noise_source = "stated" if frame.noise else "measured"
    gains = frame.white_balance or frame.daylight_balance
    balance = ", ".join(f"{gain:.3g}" for gain in gains) if gains else "none; will be estimated"
    properties = {
        "size": f"{width}×{height}, upright",
        "frames": str(len(frame_paths)),
        "layout": frame.layout,
        **_describe_levels(frame),
        "noise": f"variance {shot_noise:.2g}·x + {read_noise:.2g}, {noise_source}",
        "crop": _describe_crops(frame),
        "balance": balance,
        "matrix": "stated" if frame.color_matrix else "none",
    }
    lines = [str(path), *(f"  {key:9}{value}" for key, value in properties.items())]
    return "\n".join(lines), error_message


def describe_dataset(directory: Path, sensor: SensorLike | None = None) -> tuple[str, list[str]]:
    """Describe each split of a dataset, and the first frame that exists.

    Args:
        directory: A dataset directory, or the download of a public dataset.
        sensor: The sensor config, if its frames are mosaic files.

    Returns:
        The text to print, and the messages of invalid labels and missing files.
    """
    if not find_existing_splits(directory):
        raise RawError(f"{directory}: is a directory with no dataset; give one of its files")
    splits = resolve_splits(str(directory))
    public_dataset = next(iter(splits.values())).public_dataset
    lines = [f"{directory}: {public_dataset.name if public_dataset else 'a dataset'}"]
    error_messages = []
    records = []
    for split, source in splits.items():
        try:
            labels = source.read()
        except RawError as error:
            error_messages.append(str(error))
            continue
        error_messages += summarize_messages(labels.errors + labels.missing_file_errors)
        lines += [split, *(f"  {key:9}{value}" for key, value in _describe_split(labels))]
        records += [record for record in labels.records if not record.get("unresolved")]
    if records:
        try:
            frame_sensor = sensor or records[0].get("sensor")
            lines.append(describe_file(Path(records[0]["file_name"]), frame_sensor)[0])
        except RawError as error:
            error_messages.append(str(error))
    return "\n".join(lines), error_messages


def _describe_split(labels: LabelSet) -> list[tuple[str, str]]:
    box_counts = Counter(
        labels.class_names[annotation["category_id"]]
        for record in labels.records
        for annotation in record["annotations"]
        if not annotation.get("iscrowd")
    )
    tag_counts = Counter(tag for record in labels.records for tag in record.get(TAGS_KEY, ()))

    def format_counts(counts: Counter[str]) -> str:
        items = [f"{name} {count}" for name, count in counts.most_common()]
        return join_truncated(items, _MAX_LISTED_COUNTS) or "none"

    return [
        ("labels", str(labels.source_path)),
        ("frames", str(len(labels.records))),
        ("boxes", format_counts(box_counts)),
        ("tags", format_counts(tag_counts)),
        *(("warning", message) for message in summarize_messages(labels.warnings)),
    ]


def _describe_crops(frame: RawFrame) -> str:
    if not frame.camera_crops:
        return "straightened" if frame.has_turned_crop else "none"
    boxes = (", ".join(f"{edge:.0f}" for edge in crop) for crop in frame.camera_crops)
    return " or ".join(f"[{box}]" for box in boxes)


def _describe_levels(frame: RawFrame) -> dict[str, str]:
    step = 1 + 2 * (min(frame.mosaic.shape) // 1000)  # odd, so that every color is sampled
    sample = frame.mosaic[::step, ::step]
    median, percentile_99 = np.quantile(sample, (0.5, 0.99))
    clipped_fraction = compute_clipped_fraction(frame, sample)
    black_fraction = np.mean(sample <= float(np.mean(frame.black)))
    return {
        "levels": format_levels(frame),
        "counts": f"{frame.mosaic.min():.6g} to {frame.mosaic.max():.6g}; "
        f"median {median:.6g}, 99% below {percentile_99:.6g}",
        "clipping": f"{clipped_fraction:.2%} at white, {black_fraction:.2%} at or below black",
    }


def write_sensor_draft(path: Path, output_directory: Path) -> str:
    """Write a draft sensor config, and a grid of thumbnails with which the user can verify it.

    Args:
        path: A mosaic file or a frame path.
        output_directory: Receives both files. It must not be on the sensor.yaml search path.

    Returns:
        The text to print: the candidate formats, the draft and the next steps.
    """
    file, _ = split_frame_path(path)
    draft_path = output_directory / DRAFT_FILE_NAME
    if os.path.realpath(draft_path) in map(os.path.realpath, list_sensor_config_paths(file)):
        raise RawError(
            f"--output {output_directory} is on the sensor.yaml search path of {file}, "
            "so the unverified draft would be loaded; choose another directory"
        )
    candidates, size_config = _probe_format(file)
    best_config, *other_configs = [candidate.to_sensor_config() for candidate in candidates] or [
        size_config
    ]
    thumbnails = [
        _render_thumbnail(_read_counts(file, config), {"layout": "mono"})
        for config in other_configs
    ]
    counts = _read_counts(file, best_config)
    draft = estimate_sensor_config(counts, best_config)
    levels = {key: draft[key] for key in ("black", "white")}
    if draft["layout"] == RGB_LAYOUT:  # `counts` has the channels' samples in RGGB order
        layout_row = [(RGB_LAYOUT, _render_thumbnail(counts, {"layout": "RGGB", **levels}))]
    else:
        layout_row = [
            (layout, _render_thumbnail(counts, {"layout": layout, **levels}))
            for layout in list_candidate_layouts(draft["layout"])
        ]
    rows = [layout_row]
    paragraphs = []
    if candidates:
        captions = [
            f"{rank}. {candidate.width}×{candidate.height} {_format_packing(candidate)}"
            for rank, candidate in enumerate(candidates, 1)
        ]
        thumbnails.insert(0, _render_thumbnail(counts, {"layout": "mono"}))
        rows.insert(0, list(zip(captions, thumbnails, strict=True)))
        paragraphs += [
            f"{file}: candidate formats, smoothest image first",
            _format_candidate_table(candidates),
        ]

    outputs = OutputDirectory(output_directory, "inspect")
    outputs.prepare_outputs([DRAFT_FILE_NAME, CANDIDATES_FILE_NAME])
    draft_text = format_sensor_draft(draft, counts.min(), counts.max())
    outputs.write_text(DRAFT_FILE_NAME, draft_text)
    save_image(outputs, CANDIDATES_FILE_NAME, make_image_grid(rows, _CELL_SIZE))
    copy_command = shlex.join(["cp", "-i", str(draft_path), str(file.parent / DRAFT_FILE_NAME)])
    grid_path = output_directory / CANDIDATES_FILE_NAME
    paragraphs += [
        f"{draft_path}:\n{draft_text.strip()}",
        f"Look at {grid_path}, correct the draft, and then run:\n{copy_command}",
    ]
    return "\n\n".join(paragraphs)


def _probe_format(file: Path) -> tuple[list[DumpFormatCandidate], dict[str, Any]]:
    """Return the candidate formats of a byte buffer, and any keys that an array requires.

    A 3-D array of four frames could also be four color planes. `width` and `height` select frames.
    """
    if is_headerless(file):
        return probe_dump_format(file, _MAX_CANDIDATES), {}
    sensor = load_sensor(_PLACEHOLDER_SENSOR_CONFIG)
    try:
        pixels = read_stored_frame(file, open_mosaic_file(file, sensor), 0, sensor)[0].squeeze()
    except ThreeChannelError:
        return [], {"layout": RGB_LAYOUT}
    if pixels.ndim == 3:
        try:
            interleave_planes(file, pixels, sensor)
        except RawError:
            return [], {"width": pixels.shape[2], "height": pixels.shape[1]}
    if file.suffix.lower() == ".npy" and pixels.dtype == np.uint8 and pixels.ndim == 2:
        candidates = probe_row_packing(pixels, _MAX_CANDIDATES)
        if candidates and candidates[0].packing != "uint8":
            return candidates, {}
    return [], {}


def _read_counts(file: Path, sensor_config: dict[str, Any]) -> np.ndarray:
    """Read the (H, W) counts of the first frame, as stored."""
    sensor = load_sensor(_PLACEHOLDER_SENSOR_CONFIG | sensor_config)
    reader = open_mosaic_file(file, sensor, validate_size=False)
    pixels = read_stored_frame(file, reader, 0, sensor)[0]
    counts = interleave_planes(file, pixels, sensor)
    if not np.isfinite(counts).all():
        raise RawError(f"{file}: contains NaN or infinite values")
    return counts


def _render_thumbnail(counts: np.ndarray, sensor_config: dict[str, Any]) -> np.ndarray:
    default_levels = {"black": 0, "white": max(float(counts.max()), 1)}
    # Floats skip the byte order validation, which an incorrect candidate would fail.
    frame = build_frame_from_array(
        counts.astype(np.float32), load_sensor(default_levels | sensor_config)
    )
    factor = max(
        length // cell_length for length, cell_length in zip(counts.shape, _CELL_SIZE, strict=True)
    )
    frame = downsample(frame, max(1, min(factor, min(frame.mosaic.shape) // 4)))
    image = render_preview(replace(frame, color_matrix=None))
    if sensor_config["layout"] == "mono":
        image = image[..., [1, 1, 1]]
    return resize_to_fit(np.ascontiguousarray(image), frame.window, frame.window, _CELL_SIZE)


def _format_packing(candidate: DumpFormatCandidate) -> str:
    if candidate.byte_order == "big":
        return f"{candidate.packing} big-endian"
    return candidate.packing


def _format_candidate_table(candidates: list[DumpFormatCandidate]) -> str:
    header = ["Size", "Packing", "Stride", "Offset", "Frames", "Roughness"]
    rows = [
        [
            f"{candidate.width}×{candidate.height}",
            _format_packing(candidate),
            str(candidate.stride),
            str(candidate.offset),
            str(candidate.frame_count),
            f"{candidate.roughness:.2f}",
        ]
        for candidate in candidates
    ]
    return format_text_table([header, *rows])
