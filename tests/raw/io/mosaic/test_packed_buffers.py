"""Tests for reading packed pixels from dumps, arrays and `.npy` files."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rawdet import RawError, Sensor, read_frames, read_raw
from rawdet.detectors.inputs import open_input_frame
from rawdet.raw.sensor.packing import PACKINGS, unpack_rows

COUNTS = np.random.default_rng(0).integers(0, 4096, (8, 12))


def extract_bits(value, first, last):
    return [value >> bit & 1 for bit in range(first, last + 1)]


def pack_pixels(values, packing, byte_order="little"):
    """Pack `values` bit by bit, least significant bit first, as a reference implementation."""
    values = [int(value) for value in values]
    bits = []
    depth = int("".join(filter(str.isdigit, packing)))
    low_bit_count = depth - 8
    if packing.startswith("uint"):
        for value in values:
            for byte in range(depth // 8)[:: 1 if byte_order == "little" else -1]:
                bits += extract_bits(value, 8 * byte, 8 * byte + 7)
    elif packing.startswith("mipi"):  # the kernel's tables for SRGGB10P, SRGGB12P and SRGGB14P
        group_size = 2 if depth == 12 else 4
        values += [0] * (-len(values) % group_size)
        for start in range(0, len(values), group_size):
            for first, last in ((low_bit_count, depth - 1), (0, low_bit_count - 1)):
                for value in values[start : start + group_size]:
                    bits += extract_bits(value, first, last)
    elif packing.endswith("Packed"):  # GigE Vision: high A, the low bits of A and B, high B
        for index, value in enumerate(values):
            high_bits = extract_bits(value, low_bit_count, depth - 1)
            nibble = extract_bits(value % 2**low_bit_count, 0, 3)
            bits += nibble + high_bits if index % 2 else high_bits + nibble
    else:  # GenICam: lowest bit first, with no gaps
        for value in values:
            bits += extract_bits(value, 0, depth - 1)
    return bytes(
        sum(bit << position for position, bit in enumerate(bits[start : start + 8]))
        for start in range(0, len(bits), 8)
    )


def make_buffer(packing, padding):
    return np.array([list(pack_pixels(row, packing) + bytes(padding)) for row in COUNTS], np.uint8)


OPTIONAL_STRIDES = st.none() | st.integers(1, 60)


@pytest.mark.parametrize(
    ("packing", "data", "counts"),
    [
        ("mipi14", "ff 00 00 00 80 10 fc", [0x3FC0, 0b10, 0b1, 0x3F]),
        ("10p", "01 08 30 00 ff", [1, 2, 3, 0x3FC]),
        ("12p", "bc 3a 12", [0xABC, 0x123]),
        ("12Packed", "ab 3c 12", [0xABC, 0x123]),
        ("10Packed", "ff 21 01", [0x3FD, 6]),
    ],
)
def test_unpack_rows_matches_specification_examples(packing, data, counts):
    row = np.frombuffer(bytes.fromhex(data), np.uint8)[None]
    assert unpack_rows(row, packing, len(counts)).tolist() == [counts]


@pytest.mark.parametrize("packing", PACKINGS)
@given(
    st.integers(4, 13),
    st.integers(4, 7),
    st.none() | st.integers(0, 5),
    st.sampled_from(["little", "big"]),
    st.integers(0, 2**32),
)
def test_packing_round_trips(tmp_path, packing, width, height, padding, byte_order, seed):
    white = 2 ** PACKINGS[packing].bits - 1
    counts = np.random.default_rng(seed).integers(0, white + 1, (height, width))
    rows = [pack_pixels(row, packing, byte_order) + b"\xff" * (padding or 0) for row in counts]
    row_bytes = np.frombuffer(b"".join(rows), np.uint8).reshape(height, -1)
    np.testing.assert_array_equal(unpack_rows(row_bytes, packing, width, byte_order), counts)

    is_continuous = padding is None and not packing.startswith("mipi")
    data = pack_pixels(counts.ravel(), packing, byte_order) if is_continuous else b"".join(rows)
    (tmp_path / "a.raw").write_bytes(b"head" + data)
    stride = None if padding is None else len(rows[0])
    sensor = Sensor("RGGB", 0, white, width, height, packing, byte_order, 4, stride)
    expected = counts[: height // 2 * 2, : width // 2 * 2].astype(np.float32)
    np.testing.assert_array_equal(read_raw(tmp_path / "a.raw", sensor).mosaic, expected)


@pytest.mark.parametrize(
    ("array", "name", "stride"),
    [
        (make_buffer("mipi12", 6), "SRGGB12_CSI2P", 24),
        (np.asfortranarray(make_buffer("mipi12", 6)), "SRGGB12_CSI2P", 24),
        (make_buffer("12p", 0).ravel(), "BayerRG12p", None),
        (make_buffer("uint16", 0).reshape(8, 12, 2), "SRGGB12", None),
        (make_buffer("uint16", 8).view("<u2"), "SRGGB12", 32),
        (COUNTS.astype("u2"), "SRGGB12_CSI2P", 24),
    ],
    ids=["rows", "Fortran order", "flat", "two channels", "padded view", "unpacked already"],
)
def test_buffer_is_read_from_array_or_npy_file(tmp_path, array, name, stride):
    sensor = Sensor(format=name, black=0, width=12, height=8, stride=stride, first_axis="frames")
    np.save(tmp_path / "one.npy", array)
    np.save(tmp_path / "three.npy", np.stack([array * 0, array, array * 0]))
    for source in (array, tmp_path / "one.npy", tmp_path / "three.npy#1"):
        with open_input_frame(source, sensor) as frame:
            np.testing.assert_array_equal(frame.mosaic, COUNTS)


def test_buffer_with_undeclared_padding_raises():
    sensor = Sensor(format="SRGGB12_CSI2P", black=0, width=12, height=8)
    with pytest.raises(RawError, match="rows of 24 bytes.*`stride`"):
        open_input_frame(make_buffer("mipi12", 6), sensor).__enter__()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["raw", "npy"])
@pytest.mark.parametrize("layout", ["GRBG", "mono", "RYYCy", "quad_BGGR"])
@given(
    # A larger dump only repeats the same code for thousands of tiny frames.
    st.lists(st.sampled_from([0, 1, 2, 3, 4, 8, 12, 18, 24]), max_size=4).filter(
        lambda shape: np.prod(shape) <= 5000
    ),
    st.sampled_from(["u1", "u1", ">u2", "f4", "?", "O"]),
    st.fixed_dictionaries(
        {
            "packing": st.sampled_from(list(PACKINGS)),
            "width": st.sampled_from([4, 9, 12]),
            "height": st.sampled_from([4, 8]),
        },
        optional={
            "stride": OPTIONAL_STRIDES,
            "frame_stride": OPTIONAL_STRIDES,
            "offset": st.integers(0, 9),
            "planes": st.just("RGGB"),
            "knees": st.just([[100, 100], [255, 9000]]),
        },
    ),
)
def test_buffer_fuzzing_raises_only_raw_error(tmp_path, suffix, layout, shape, dtype, fields):
    array = np.random.default_rng(0).integers(0, 256, shape).astype(dtype)
    path = tmp_path / f"a.{suffix}"
    if suffix == "npy":
        np.save(path, array)
    else:
        path.write_bytes(array.astype("u1").tobytes())
    sensor = {"layout": layout, "black": 0, "white": 255, **fields}
    for read in (
        lambda: list(read_frames(path, sensor)),
        lambda: [open_input_frame(array, sensor).__enter__()],
    ):
        try:
            assert all(np.isfinite(frame.linear()).all() for frame in read())
        except RawError as error:
            assert "\n" not in str(error)
