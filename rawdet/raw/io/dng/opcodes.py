"""DNG opcodes: corrections, such as lens shading, that a DNG reader must apply."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from rawdet.raw.frame import SITES

_ROWS_PER_BAND = 128  # keeps temporary arrays small
_AREA_STRUCT = struct.Struct(">4i4I")
_MAP_TABLE_MAX = 0xFFFF


class OpcodeType(IntEnum):
    """Opcode names and IDs, as in the DNG specification."""

    WarpRectilinear = 1
    WarpFisheye = 2
    FixVignetteRadial = 3
    FixBadPixelsConstant = 4
    FixBadPixelsList = 5
    TrimBounds = 6
    MapTable = 7
    MapPolynomial = 8
    GainMap = 9
    DeltaPerRow = 10
    DeltaPerColumn = 11
    ScalePerRow = 12
    ScalePerColumn = 13
    WarpRectilinear2 = 14


WARP_OPCODES = (OpcodeType.WarpRectilinear, OpcodeType.WarpFisheye, OpcodeType.WarpRectilinear2)
BAD_PIXEL_OPCODES = (OpcodeType.FixBadPixelsConstant, OpcodeType.FixBadPixelsList)


@dataclass(frozen=True)
class Opcode:
    """One entry of an opcode list.

    Attributes:
        opcode_type: the operation.
        is_optional: whether a reader may skip it.
        body: its parameters, as big-endian bytes.
    """

    opcode_type: OpcodeType
    is_optional: bool
    body: bytes


class UnsupportedOpcodeError(Exception):
    """Raised for a mandatory opcode that cannot be applied. The message is the opcode's name."""


def parse_opcodes(data: bytes) -> list[Opcode]:
    """Parse the value of an OpcodeList tag, skipping unknown opcodes that are optional.

    Raises:
        UnsupportedOpcodeError: if an unknown opcode is mandatory.
    """
    opcodes = []
    offset = 4
    for _ in range(int.from_bytes(data[:4], "big")):
        opcode_id, _version, flags, body_size = struct.unpack_from(">4I", data, offset)
        (body,) = struct.unpack_from(f"{body_size}s", data, offset + 16)
        offset += 16 + body_size
        is_optional = bool(flags & 1)
        if opcode_id in list(OpcodeType):
            opcodes.append(Opcode(OpcodeType(opcode_id), is_optional, body))
        elif not is_optional:
            raise UnsupportedOpcodeError(f"opcode {opcode_id}")
    return opcodes


def fix_bad_pixels(
    image: np.ndarray, opcode: Opcode, convert_value: Callable[[int], float]
) -> None:
    """Replace each bad pixel, in place, with the mean of its valid neighbors of the same color.

    Args:
        image: (H, W, planes) values.
        opcode: one of `BAD_PIXEL_OPCODES`.
        convert_value: maps a stored value to its value in `image`.
    """
    if opcode.opcode_type == OpcodeType.FixBadPixelsConstant:
        bad_mask = image[..., 0] == convert_value(struct.unpack_from(">I", opcode.body)[0])
    else:
        point_count, rectangle_count = struct.unpack_from(">4xII", opcode.body)
        coordinate_count = 2 * point_count + 4 * rectangle_count
        coordinates = np.frombuffer(opcode.body, ">i4", coordinate_count, 12).clip(min=0)
        bad_mask = np.zeros(image.shape[:2], bool)
        points = coordinates[: 2 * point_count].reshape(-1, 2)
        bad_mask[tuple(points[(points < bad_mask.shape).all(1)].T)] = True
        for top, left, bottom, right in coordinates[2 * point_count :].reshape(-1, 4):
            bad_mask[top:bottom, left:right] = True
    height, width = bad_mask.shape
    rows, columns = np.divmod(np.flatnonzero(bad_mask), width)
    neighbor_sum = np.zeros((len(rows), image.shape[2]))
    neighbor_count = np.zeros((len(rows), 1))
    for dy, dx in itertools.product((-2, 0, 2), repeat=2):
        y = (rows + dy).clip(0, height - 1)
        x = (columns + dx).clip(0, width - 1)
        is_valid = ((y == rows + dy) & (x == columns + dx) & ~bad_mask[y, x])[:, None]
        neighbor_sum += image[y, x] * is_valid
        neighbor_count += is_valid
    mean = neighbor_sum / neighbor_count.clip(min=1)
    if image.dtype.kind != "f":
        mean = mean.round()
    image[rows, columns] = np.where(neighbor_count > 0, mean, image[rows, columns])


def apply_value_opcode(
    image: np.ndarray, opcode: Opcode, max_value: float, site_channels: np.ndarray | None
) -> None:
    """Apply an opcode that maps pixel values, in place.

    Args:
        image: (H, W, planes) float32 values.
        opcode: any opcode except a warp, a bad-pixel opcode or TrimBounds.
        max_value: results are clipped to ±`max_value`.
        site_channels: (2, 2) index of the color plane at each site, if `image` is a mosaic and the
            opcode is defined on the demosaiced image.
    """
    height, width, stored_plane_count = image.shape
    if opcode.opcode_type == OpcodeType.FixVignetteRadial:  # it has no area parameters
        area = (0, 0, 0, 0, 0, 4, 1, 1)
        body = opcode.body
    else:
        area = _AREA_STRUCT.unpack_from(opcode.body)
        body = opcode.body[_AREA_STRUCT.size :]
    y0, x0, y1, x1, first_plane, plane_count, row_pitch, column_pitch = area
    if y1 <= y0 or x1 <= x0:  # an empty area means the entire image
        y0 = 0
        x0 = 0
        y1 = height
        x1 = width
    rows = _clip_range(y0, y1, row_pitch, height)
    columns = _clip_range(x0, x1, column_pitch, width)
    make_transform = _build_transform_factory(
        opcode.opcode_type, body, (height, width), (y0, x0), (row_pitch, column_pitch), max_value
    )
    regions = _iterate_plane_regions(rows, columns, stored_plane_count, site_channels)
    for ys, xs, stored_plane, color_plane in regions:
        if not (first_plane <= color_plane < first_plane + plane_count and ys and xs):
            continue
        transform = make_transform(np.array(xs), color_plane)
        for start in range(0, len(ys), _ROWS_PER_BAND):
            band_ys = ys[start : start + _ROWS_PER_BAND]
            values = image[_range_to_slice(band_ys), _range_to_slice(xs), stored_plane]
            # Clipping at 0 would remove the negative half of the noise in dark areas.
            np.clip(transform(values, np.array(band_ys)), -max_value, max_value, out=values)


def _clip_range(start: int, stop: int, pitch: int, size: int) -> range:
    """Return the part of `range(start, stop, pitch)` that is within [0, size)."""
    return range(start if start >= 0 else start % max(pitch, 1), min(stop, size), pitch)


def _range_to_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def _iterate_plane_regions(
    rows: range, columns: range, plane_count: int, site_channels: np.ndarray | None
) -> Iterator[tuple[range, range, int, int]]:
    """Yield (rows, columns, stored plane, color plane) for each plane or mosaic site."""

    def filter_by_parity(indices: range, parity: int) -> range:
        if indices.step % 2:
            return indices[(indices.start + parity) % 2 :: 2]
        return indices if indices.start % 2 == parity else range(0)

    if site_channels is None:
        yield from ((rows, columns, plane, plane) for plane in range(plane_count))
    else:
        for y, x in SITES:
            color_plane = int(site_channels[y, x])
            yield filter_by_parity(rows, y), filter_by_parity(columns, x), 0, color_plane


_BandTransform = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A function of a band's (values, row indices) that returns its new values."""

_TransformFactory = Callable[[np.ndarray, int], _BandTransform]
"""A function of (column indices, plane), so that per-column work is shared by all bands."""


def _read_finite_floats(body: bytes, dtype: str, count: int, offset: int = 0) -> np.ndarray:
    values = np.frombuffer(body, dtype, count, offset)
    if not (count and (np.abs(values) < 1e30).all()):
        raise ValueError(
            "an opcode's parameters must be one or more finite numbers, got "
            f"{count} with a maximum magnitude of {np.abs(values).max(initial=0):g}"
        )
    return values.astype(np.float32)


def _build_transform_factory(
    opcode_type: OpcodeType,
    body: bytes,
    image_size: tuple[int, int],
    origin: tuple[int, int],
    pitch: tuple[int, int],
    max_value: float,
) -> _TransformFactory:
    """Parse the parameters that follow an opcode's area. All pairs are in (row, column) order."""
    if opcode_type == OpcodeType.GainMap:
        return _build_gain_map_factory(body, image_size)
    if opcode_type == OpcodeType.FixVignetteRadial:
        return _build_vignette_factory(body, image_size)
    (count,) = struct.unpack_from(">I", body)
    if opcode_type == OpcodeType.MapPolynomial:
        coefficients = _read_finite_floats(body, ">f8", count + 1, 4)[::-1]
        return lambda _xs, _plane: lambda values, _ys: np.polyval(coefficients, values)
    if opcode_type == OpcodeType.MapTable:
        scale = _MAP_TABLE_MAX / max_value
        table = np.frombuffer(body, ">u2", count, 4) / np.float32(scale)
        return lambda _xs, _plane: (
            lambda values, _ys: table.take(np.rint(values * scale).astype(int), mode="clip")
        )
    table = _read_finite_floats(body, ">f4", count, 4)
    is_delta = opcode_type in (OpcodeType.DeltaPerRow, OpcodeType.DeltaPerColumn)
    operation = np.add if is_delta else np.multiply
    if opcode_type in (OpcodeType.DeltaPerRow, OpcodeType.ScalePerRow):
        return lambda _xs, _plane: (
            lambda values, ys: operation(values, table[(ys - origin[0]) // pitch[0], None])
        )
    return lambda xs, _plane: (
        lambda values, _ys: operation(values, table[(xs - origin[1]) // pitch[1]])
    )


def _build_gain_map_factory(body: bytes, image_size: tuple[int, int]) -> _TransformFactory:
    *grid_shape, plane_count = struct.unpack_from(">2I32xI", body)
    spacing, origin = _read_finite_floats(body, ">f8", 4, 8).reshape(2, 2)
    gains = _read_finite_floats(body, ">f4", math.prod(grid_shape) * plane_count, 44)
    gains = gains.reshape(*grid_shape, plane_count)

    def interpolate_grid(grid: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
        """Interpolate `grid` along its first axis at these pixel centers of the image's `axis`."""
        position = ((indices + 0.5) / image_size[axis] - origin[axis]) / max(spacing[axis], 1e-9)
        position = position.clip(0, len(grid) - 1)
        lower = position.astype(int)
        upper = np.minimum(lower + 1, len(grid) - 1)
        weight = (position - lower).astype(np.float32)[:, None]
        return grid[lower] * (1 - weight) + grid[upper] * weight

    def make_transform(xs: np.ndarray, plane: int) -> _BandTransform:
        column_gains = interpolate_grid(gains[..., min(plane, plane_count - 1)].T, xs, 1).T.copy()
        return lambda values, ys: values * interpolate_grid(column_gains, ys, 0)

    return make_transform


def _compute_optical_center(
    relative_x: float, relative_y: float, image_size: tuple[int, int]
) -> tuple[float, float, float]:
    """Return the center's x and y, and its distance to the farthest corner, in pixels."""
    height, width = image_size
    max_radius = math.hypot(
        max(relative_x, 1 - relative_x) * width, max(relative_y, 1 - relative_y) * height
    )
    return relative_x * width, relative_y * height, max_radius


def _build_vignette_factory(body: bytes, image_size: tuple[int, int]) -> _TransformFactory:
    *coefficients, relative_x, relative_y = _read_finite_floats(body, ">f8", 7).tolist()
    center_x, center_y, max_radius = _compute_optical_center(relative_x, relative_y, image_size)
    gain_polynomial = np.array([*coefficients[::-1], 1], np.float32)

    def compute_squared_distance(indices: np.ndarray, center: float) -> np.ndarray:
        return (((indices + 0.5 - center) / max_radius) ** 2).astype(np.float32)

    def make_transform(xs: np.ndarray, _plane: int) -> _BandTransform:
        dx_squared = compute_squared_distance(xs, center_x)

        def apply_gain(values: np.ndarray, ys: np.ndarray) -> np.ndarray:
            dy_squared = compute_squared_distance(ys, center_y)[:, None]
            return values * np.polyval(gain_polynomial, dy_squared + dx_squared)

        return apply_gain

    return make_transform


def compute_max_warp_shift(opcode: Opcode, image_size: tuple[int, int]) -> float:
    """Return the maximum displacement, in pixels, that a warp applies to the green plane.

    Args:
        opcode: one of `WARP_OPCODES`. A mandatory WarpRectilinear2 gives infinity.
        image_size: (height, width) in pixels.
    """
    if opcode.opcode_type == OpcodeType.WarpRectilinear2:
        # If it is optional, the file also has an older warp opcode as a fallback.
        return 0.0 if opcode.is_optional else math.inf
    is_rectilinear = opcode.opcode_type == OpcodeType.WarpRectilinear
    (plane_count,) = struct.unpack_from(">I", opcode.body)
    terms_per_plane = 6 if is_rectilinear else 4
    parameter_count = plane_count * terms_per_plane + 2
    parameters = _read_finite_floats(opcode.body, ">f8", parameter_count, 4).tolist()
    relative_x, relative_y = parameters[-2:]
    green_plane = min(1, plane_count - 1)
    terms = parameters[green_plane * terms_per_plane :][:terms_per_plane]
    center_x, center_y, max_radius = _compute_optical_center(relative_x, relative_y, image_size)
    x = (np.linspace(0, image_size[1], 65) - center_x) / max_radius
    y = (np.linspace(0, image_size[0], 65)[:, None] - center_y) / max_radius
    radius = np.hypot(x, y).clip(min=1e-9)
    projected_radius = radius if is_rectilinear else np.arctan(radius)
    radial = projected_radius * np.polyval(terms[3::-1], projected_radius**2) / radius - 1
    tangential_y, tangential_x = terms[4:] or (0, 0)
    dx = x * radial + tangential_y * 2 * x * y + tangential_x * (radius**2 + 2 * x**2)
    dy = y * radial + tangential_x * 2 * x * y + tangential_y * (radius**2 + 2 * y**2)
    return float(np.hypot(dx, dy).max() * max_radius)
