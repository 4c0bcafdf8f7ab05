"""The sensor config (`sensor.yaml`), which supplies the metadata that a mosaic file lacks."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from rawdet.raw.cfa import REMOSAIC_PATTERNS, RGB_LAYOUT, get_bayer_equivalent, parse_layout
from rawdet.raw.color import parse_color_matrix, parse_white_balance
from rawdet.raw.frame import SITE_CHANNEL
from rawdet.raw.orientation import BAYER_PATTERNS, ORIENTATION_TO_FLIP
from rawdet.raw.sensor.companding import Knees, parse_knees
from rawdet.raw.sensor.packing import PACKINGS
from rawdet.raw.sensor.pixel_formats import parse_pixel_format
from rawdet.raw.sensor.public_datasets import find_public_sensor_fields
from rawdet.utils.errors import RawError, StrPath, prefix_errors, wrap_errors
from rawdet.utils.file_io import read_json, read_yaml
from rawdet.utils.validation import normalize_keys

_REQUIRED: Any = None  # required, unless `format` or `knees` implies the value
_OMITTED_FROM_REPR_IF_NONE = (
    "format",
    "knees",
    "frame_stride",
    "crop",
    "first_axis",
    "override_camera",
    "camera_orientation",
)
_OVERRIDE_KEY = "override_camera"
_CAMERA_OVERRIDE_KEYS = ("black", "white", "white_balance", "camera_orientation")
_CONFIG_FILE_NAMES = ("sensor.yaml", "sensor.yml", "sensor.json")

_FieldParser = tuple[Callable[[Any], Any], str]
"""A function that returns the parsed value, or None if invalid, and a description for errors."""


@dataclass(frozen=True, repr=False)
class Sensor:
    """The metadata needed to decode a mosaic file: a binary dump, NPY, TIFF, PNG, PGM or BMP.

    The fields are the keys of `sensor.yaml`. They are validated and normalized on construction,
    and never guessed from the pixels. `layout`, `black` and `white` are required, unless `format`
    or `knees` implies them. Levels are in counts, as stored in the file.

    Attributes:
        layout: the colors of the stored top-left cell in row-major order, such as "GRBG" or
            "RCCB"; a Quad Bayer name such as "quad_RGGB"; the 36 letters of an X-Trans cell;
            "mono"; or "RGB" for a demosaiced linear image, (H, W, 3) or (3, H, W).
        black: the black level: one number, or one for each color of `layout`, in its order.
        white: the white (full-scale) level.
        width: the stored width, in pixels. Required for a dump; checked against other files.
        height: the stored height, in pixels. Required for a dump; checked against other files.
        packing: how a dump stores its pixels: "uint8", "uint16", "uint24", "uint32", "mipi10",
            "mipi12", "mipi14", "10p", "12p", "14p", "10Packed" or "12Packed".
        byte_order: "little" or "big", for a dump with a "uint" packing.
        offset: the number of bytes before the first row of a dump.
        stride: the number of bytes from the start of one row of a dump to the next, if rows are
            padded.
        planes: the color order of a four-plane array, such as "RGBG". Defaults to `layout`.
        orientation: the EXIF orientation of the stored pixels, from 1 (upright) to 8.
        white_balance: the R, G, B gains, on any scale.
        color_matrix: the 3×3 matrix from white-balanced camera RGB to linear sRGB. Each row must
            sum to 1.
        noise: (a, b) such that a pixel at level x, with black at 0 and white at 1, has variance
            a·x + b.
        format: a V4L2, libcamera, GenICam or ROS pixel format, such as "SRGGB10_CSI2P". It implies
            `layout` and `packing`, and gives the default of `white`.
        knees: the (stored, linear) points of an HDR sensor's companding curve. `black` and `white`
            remain stored values, and `white` defaults to the last knee.
        frame_stride: the number of bytes from the start of one frame of a dump to the next, if
            frames are padded.
        crop: the (x0, y0, x1, y1) box of stored pixels to keep, before `orientation` is applied.
            All other fields describe the uncropped pixels.
        first_axis: "frames" confirms that a stack of three or four images is a sequence, rather
            than the color planes of one frame.
        override_camera: if True, the config applies to camera files instead of mosaic files. It
            may then set only `black` (in R, G, G, B order), `white`, `white_balance` and
            `camera_orientation`, each of which replaces the file's value.
        camera_orientation: the EXIF orientation to apply to a camera file, from 1 (as stored) to 8.

    Raises:
        RawError: if a value is invalid, a required field is missing, or two fields conflict.
    """

    layout: str = _REQUIRED
    black: float | Sequence[float] = _REQUIRED
    white: float = _REQUIRED
    width: int | None = None
    height: int | None = None
    packing: str | None = None
    byte_order: str = "little"
    offset: int = 0
    stride: int | None = None
    planes: str | None = None
    orientation: int = 1
    white_balance: Sequence[float] | None = None
    color_matrix: Sequence[Any] | None = None
    noise: Sequence[float] | None = None
    format: str | None = None
    knees: Knees | None = None
    frame_stride: int | None = None
    crop: Sequence[int] | None = None
    first_axis: str | None = None
    override_camera: bool | None = None
    camera_orientation: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            parse, expected = _FIELD_PARSERS[field.name]
            try:
                parsed_value = parse(value)
            except (TypeError, ValueError, OverflowError):
                parsed_value = None
            if parsed_value is None:
                raise RawError(f"sensor `{field.name}` must be {expected}, got {value!r}")
            object.__setattr__(self, field.name, parsed_value)
        self._expand_rgb_black()
        if self.override_camera:
            self._validate_camera_overrides()
            return
        if self.camera_orientation:
            raise RawError(
                f"sensor `camera_orientation` requires `{_OVERRIDE_KEY}`; for a mosaic file, set "
                "`orientation`"
            )
        if self.knees:
            self._apply_knees(self.knees[-1][0])
        if self.format:
            self._apply_format(self.format)
        elif self.packing and not (self.width and self.height):
            raise RawError("a sensor with `packing` also needs `width` and `height`")
        if missing_keys := [
            key for key in ("layout", "black", "white") if getattr(self, key) is None
        ]:
            raise RawError(f"the sensor config lacks {', '.join(missing_keys)}")
        if self.layout in REMOSAIC_PATTERNS and np.ptp(self.black):
            raise RawError(
                f"sensor `black` must be one number for {REMOSAIC_PATTERNS[self.layout]}, "
                f"got {self.black}"
            )
        if self.layout == RGB_LAYOUT and (self.packing or self.planes):
            raise RawError(
                "sensor `layout` RGB describes a PNG, TIFF or array with three channels; remove "
                "`format`, `packing` and `planes`"
            )
        if self.first_axis and self.planes:
            raise RawError("sensor `first_axis` and `planes` conflict; remove the incorrect key")

    def __repr__(self) -> str:
        # Run directories store fingerprints of this text, so an unset key that older releases lack
        # must not appear in it.
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arguments = [
            f"{key}={value!r}"
            for key, value in values.items()
            if value is not None or key not in _OMITTED_FROM_REPR_IF_NONE
        ]
        return f"Sensor({', '.join(arguments)})"

    def _set_defaults(self, **values: object) -> None:
        for key, value in values.items():
            if getattr(self, key) is None:
                object.__setattr__(self, key, value)

    def _expand_rgb_black(self) -> None:
        """Convert R, G, B black levels to those of an RGGB cell."""
        if np.size(self.black) != 3:
            return
        if self.layout != RGB_LAYOUT:
            raise RawError(
                f"sensor `black` must be one number or four for a mosaic, got {self.black}"
            )
        object.__setattr__(self, "black", tuple(np.take(self.black, SITE_CHANNEL).tolist()))

    def _validate_camera_overrides(self) -> None:
        for field in fields(self):
            is_allowed = field.name in (_OVERRIDE_KEY, *_CAMERA_OVERRIDE_KEYS)
            if not is_allowed and getattr(self, field.name) != field.default:
                raise RawError(
                    f"a sensor config with `{_OVERRIDE_KEY}` may set only "
                    f"{', '.join(_CAMERA_OVERRIDE_KEYS)}, got `{field.name}`"
                )

    def _apply_knees(self, last_knee: float) -> None:
        """Derive `white` from the stored value of the last knee, or validate it against that."""
        default_white = last_knee
        if self.format:
            default_white = min(last_knee, 2.0 ** parse_pixel_format(self.format).bits - 1)
        self._set_defaults(white=default_white)
        if self.white > last_knee:
            raise RawError(
                f"sensor `knees` end at the stored value {last_knee:g}, below `white`, "
                f"{self.white:g}; give the curve's last point too, and `white` as stored"
            )

    def _apply_format(self, name: str) -> None:
        """Fill in the fields that the pixel format implies, and raise if any field conflicts."""
        pixel_format = parse_pixel_format(name)
        packing_spec = PACKINGS[pixel_format.packing]
        full_scale = 2.0**pixel_format.bits - 1
        # Some drivers shift the samples to the high bits of each integer.
        max_white = 2**packing_spec.bits - 1
        self._set_defaults(
            layout=pixel_format.layout, packing=pixel_format.packing, white=full_scale
        )
        # Other CFAs have no pixel formats, so their drivers report a Bayer or mono format.
        is_other_cfa = self.layout not in (*BAYER_PATTERNS, "mono")
        has_compatible_order = pixel_format.layout == "mono" or get_bayer_equivalent(
            self.layout
        ) in (
            None,
            pixel_format.layout,
        )
        for key, is_consistent, expected in (
            (
                "layout",
                self.layout == pixel_format.layout or (is_other_cfa and has_compatible_order),
                pixel_format.layout,
            ),
            ("packing", self.packing == pixel_format.packing, pixel_format.packing),
            ("white", self.white <= max_white, f"at most {max_white}"),
            ("byte_order", self.byte_order == "little" or not packing_spec.bit_fields, "little"),
        ):
            if not is_consistent:
                raise RawError(
                    f"sensor `{key}` is {getattr(self, key)}, but `format` {name} means "
                    f"{expected}; remove the incorrect key"
                )


def _parse_numbers(value: Any, *allowed_lengths: int) -> tuple[float, ...] | None:
    if isinstance(value, bool):
        return None
    numbers = np.array(value, np.float64).ravel()
    is_valid = len(numbers) in allowed_lengths and (np.abs(numbers) < 1e12).all()
    return tuple(numbers.tolist()) if is_valid else None


def _parse_number(value: Any) -> float | None:
    numbers = _parse_numbers(value, 1)
    return numbers[0] if numbers else None


def _parse_name(value: Any) -> str | None:
    if not isinstance(value, str):
        return None
    return value.strip() or None


def _parse_integer(value: Any, minimum: int, maximum: float = math.inf) -> int | None:
    number = float(value)
    return int(number) if number == int(number) and minimum <= number <= maximum else None


def _make_choice_parser(*choices: str) -> _FieldParser:
    choice_by_lowercase = {choice.lower(): choice for choice in choices}
    return lambda value: choice_by_lowercase.get(str(value).strip().lower()), "one of " + ", ".join(
        choices
    )


def _parse_black_levels(value: Any) -> tuple[float, ...] | None:
    levels = _parse_numbers(value, 1, 3, 4)
    return levels and levels * (4 // len(levels))


def _parse_crop(value: Any) -> tuple[int, ...] | None:
    edges = _parse_numbers(value, 4)
    if not edges or any(edge % 1 for edge in edges):
        return None
    x0, y0, x1, y1 = map(int, edges)
    return (x0, y0, x1, y1) if 0 <= x0 < x1 and 0 <= y0 < y1 else None


def _parse_noise(value: Any) -> tuple[float, ...] | None:
    coefficients = _parse_numbers(value, 2)
    return coefficients if coefficients and min(coefficients) >= 0 else None


_POSITIVE_INTEGER_PARSER = (lambda value: _parse_integer(value, 1), "a positive integer")
_ORIENTATION_PARSER = (lambda value: _parse_integer(value, 1, len(ORIENTATION_TO_FLIP)), "1 to 8")
_FIELD_PARSERS: dict[str, _FieldParser] = {
    "layout": (
        parse_layout,
        "RGGB, GRBG, GBRG, BGGR, mono or RGB; RCCB, RCCC or RYYCy in any of those orders; "
        "quad_ and a Bayer layout; or the 36 letters of an X-Trans cell",
    ),
    "black": (_parse_black_levels, "one number or four"),
    "white": (_parse_number, "a number"),
    "width": _POSITIVE_INTEGER_PARSER,
    "height": _POSITIVE_INTEGER_PARSER,
    "packing": _make_choice_parser(*PACKINGS),
    "byte_order": _make_choice_parser("little", "big"),
    "offset": (lambda value: _parse_integer(value, 0), "a non-negative integer number of bytes"),
    "stride": _POSITIVE_INTEGER_PARSER,
    "planes": _make_choice_parser(*BAYER_PATTERNS, "RGBG", "GBGR"),
    "orientation": _ORIENTATION_PARSER,
    "white_balance": (
        lambda value: parse_white_balance(_parse_numbers(value, 3) or ()),
        "three gains",
    ),
    "color_matrix": (
        lambda value: parse_color_matrix(np.array(value, np.float64).reshape(3, 3)),
        "3×3 with rows that sum to 1",
    ),
    "noise": (_parse_noise, "two non-negative numbers"),
    "format": (_parse_name, "a name"),
    "knees": (
        parse_knees,
        "increasing [stored, linear] pairs, where linear has the larger range",
    ),
    "frame_stride": _POSITIVE_INTEGER_PARSER,
    "crop": (_parse_crop, "integers [x0, y0, x1, y1] with 0 <= x0 < x1 and 0 <= y0 < y1"),
    "first_axis": _make_choice_parser("frames"),
    _OVERRIDE_KEY: (lambda value: value if isinstance(value, bool) else None, "true or false"),
    "camera_orientation": _ORIENTATION_PARSER,
}

SensorLike = Sensor | Mapping[str, Any] | StrPath


def load_sensor(config: SensorLike) -> Sensor:
    """Convert a `Sensor`, a mapping of its fields, or a YAML or JSON path to a `Sensor`."""
    if isinstance(config, Sensor):
        return config
    if isinstance(config, Mapping):
        return Sensor(**normalize_keys(config, _FIELD_PARSERS, "sensor"))
    path = Path(config)
    if not os.path.isfile(path):  # a pipe can be read only once
        return _parse_sensor_file(path)
    with wrap_errors(path):
        content = path.read_bytes()
    return _load_cached_sensor(path, content)


@lru_cache(maxsize=64)
def _load_cached_sensor(path: Path, content: bytes) -> Sensor:
    """Parse `path` once for each `content`, since a timestamp can miss a quick edit."""
    return _parse_sensor_file(path)


def _parse_sensor_file(path: Path) -> Sensor:
    content = (
        read_json(path, unique_keys=True) if path.suffix.lower() == ".json" else read_yaml(path)
    )
    with prefix_errors(path):
        return Sensor(**normalize_keys(content, _FIELD_PARSERS, "sensor"))


def find_sensor(path: Path, explicit_config: SensorLike | None = None) -> Sensor | None:
    """Return the first config without `override_camera` that applies to a mosaic file, if any.

    A file of a public dataset has a built-in config, which has the lowest precedence.

    Args:
        path: the file, whose search path is used.
        explicit_config: a config that takes precedence over those on the search path.
    """
    sensors = map(load_sensor, _iterate_configs(path, explicit_config))
    sensor = next((sensor for sensor in sensors if not sensor.override_camera), None)
    if sensor is None and (public_fields := find_public_sensor_fields(path)):
        with prefix_errors(path):
            return Sensor(**public_fields)
    return sensor


def find_camera_overrides(path: Path, explicit_config: SensorLike | None = None) -> Sensor | None:
    """Return the first config with `override_camera` that applies to a camera file, if any.

    Configs without that key are not parsed, so their errors cannot affect a camera file.

    Args:
        path: the file, whose search path is used.
        explicit_config: a config that takes precedence over those on the search path.
    """
    sensors = map(load_sensor, filter(_mentions_override, _iterate_configs(path, explicit_config)))
    return next((sensor for sensor in sensors if sensor.override_camera), None)


def has_mosaic_sensor_config(path: Path) -> bool:
    """Return whether the search path of `path` has a config that does not set `override_camera`.

    A public dataset's built-in config counts. So does an invalid one, so that reading the file
    reports the error.
    """
    try:
        return any(
            not (_mentions_override(config) and load_sensor(config).override_camera)
            for config in _iterate_configs(path, None)
        ) or bool(find_public_sensor_fields(path))
    except RawError:
        return True


def _iterate_configs(path: Path, explicit_config: SensorLike | None) -> Iterator[SensorLike]:
    if explicit_config is not None:
        yield explicit_config
    yield from filter(os.path.isfile, list_sensor_config_paths(path))


def _mentions_override(config: SensorLike) -> bool:
    if isinstance(config, Sensor):
        return bool(config.override_camera)
    if isinstance(config, Mapping):
        return any(str(key).strip().lower() == _OVERRIDE_KEY for key in config)
    with suppress(OSError):
        # Removing null bytes converts the ASCII characters of UTF-16 text.
        return _OVERRIDE_KEY.encode() in Path(config).read_bytes().replace(b"\0", b"").lower()
    return False


def list_sensor_config_paths(path: Path) -> list[Path]:
    """Return the sensor config search path of the mosaic file `path`, in order of precedence.

    It starts with `STEM.sensor.yaml`, then `sensor.yaml` in the file's directory. For a file under
    a `raw/` directory, it continues through each parent up to the dataset root above `raw/`.
    """
    directories = path.absolute().parents
    names = [directory.name for directory in directories]
    depth = names.index("raw") + 2 if "raw" in names else 1
    candidates = [path.with_name(f"{path.stem}.{name}") for name in _CONFIG_FILE_NAMES]
    return candidates + [
        directory / name for directory in list(directories)[:depth] for name in _CONFIG_FILE_NAMES
    ]
