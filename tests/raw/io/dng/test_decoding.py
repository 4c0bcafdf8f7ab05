"""Tests of each DNG tag that affects pixels or boxes, against the specification's formulas."""

import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import rawpy
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from rawdet import RawError, read_raw
from rawdet.raw.io.reader import open_raw
from tests.support.helpers import (
    BAYER_LAYOUTS,
    ORIENTATION_TRANSFORMS,
    find_red_patch_box,
    make_mosaic,
    make_red_patch_image,
    write_dng,
)

HEIGHT = 32
WIDTH = 48
BLACK = 64
WHITE = 4095
COUNTS = np.random.default_rng(0).integers(40, 1500, (HEIGHT, WIDTH))
LINEAR = (COUNTS - BLACK) / (WHITE - BLACK)
Y, X = np.mgrid[:HEIGHT, :WIDTH]
MARGINS = st.tuples(st.integers(0, 3), st.integers(0, 3))


def make_rational_tag(code, values, tag_type="2I"):
    parts = [region for value in np.ravel(values) for region in (round(value * 10_000), 10_000)]
    return (code, tag_type, len(parts) // 2, parts)


def make_opcode_tag(stage, *entries, optional=False):
    data = struct.pack(">I", len(entries))
    for opcode_id, body in entries:
        data += struct.pack(">4I", opcode_id, 0x01030000, optional, len(body)) + body
    return ((51008, 51009, 51022)[stage - 1], 7, len(data), data)


def pack_area(top=0, left=0, bottom=HEIGHT, right=WIDTH, plane=0, planes=1, pitch=(1, 1)):
    return struct.pack(">8I", top, left, bottom, right, plane, planes, *pitch)


def pack_table(values, dtype=">f4"):
    return struct.pack(">I", len(values)) + np.array(values, dtype).tobytes()


def write_dng_with_tags(path, pixels, *tags, layout="RGGB", **options):
    """Write a DNG in which `tags` override the default tags."""
    write_dng(path, pixels, layout, BLACK, WHITE, **options)
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[0]
        stored = page.asarray()
        photometric = page.photometric
        default_tags = [
            tag.astuple() for tag in page.tags if tag.code in (271, 272, 274) or tag.code > 33000
        ]
    merged = {tag[0]: tag for tag in (*default_tags, *tags)}
    planar = "contig" if stored.ndim == 3 else None
    tifffile.imwrite(
        path, stored, photometric=photometric, planarconfig=planar, extratags=merged.values()
    )
    return path


def assert_linear(path, expected, atol=1e-5):
    frame = read_raw(path)
    left, top, right, bottom = frame.window
    assert frame.sensor_size == expected.shape
    np.testing.assert_allclose(frame.linear(), expected[top:bottom, left:right], atol=atol)


SQUARED_RADIUS = ((X + 0.5 - 12) ** 2 + (Y + 0.5 - 16) ** 2) / (36**2 + 16**2)
ROW_VALUES = np.linspace(0.01, 0.3, HEIGHT)
COLUMN_VALUES = np.linspace(0.01, 0.3, WIDTH)
HALVING_TABLE = np.arange(65536) // 2
SRGB_TO_XYZ = np.array(
    [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
)
DOUBLE_GAIN_TAG = make_opcode_tag(
    2, (9, pack_area() + struct.pack(">2I4dIf", 1, 1, 1, 1, 0, 0, 1, 2))
)
CAMERA_ID_TAGS = [(271, "s", 0, "Test"), (272, "s", 0, "Sensor"), (50706, "B", 4, (1, 4, 0, 0))]
CROP_EDGES = 'c:CropLeft="0.25" c:CropTop="0.5" c:CropRight="0.75" c:CropBottom="1"'
SNAPSHOT = '<c:Saved><r:Description c:HasCrop="True" c:CropLeft="0.1"/></c:Saved>'


@given(st.integers(1, 4), st.integers(1, 4), MARGINS, st.booleans(), st.sampled_from(BAYER_LAYOUTS))
def test_black_pattern_and_deltas_are_subtracted(
    tmp_path, rows, columns, margin, has_deltas, layout
):
    rng = np.random.default_rng(rows * 5 + columns)
    pattern = rng.uniform(50, 90, (rows, columns)).round(2)
    max_delta = 9 if has_deltas else 0
    row_deltas = rng.uniform(-max_delta, max_delta, HEIGHT).round(2)
    column_deltas = rng.uniform(-max_delta, max_delta, WIDTH).round(2)
    tags = [(50713, "H", 2, (rows, columns)), make_rational_tag(50714, pattern)]
    if has_deltas:
        tags += [
            make_rational_tag(50715, column_deltas, "2i"),
            make_rational_tag(50716, row_deltas, "2i"),
        ]
    frame = read_raw(
        write_dng_with_tags(tmp_path / "a.dng", COUNTS, *tags, layout=layout, margin=margin)
    )
    black = pattern[Y % rows, X % columns] + row_deltas[Y] + column_deltas[X]
    left, top, right, bottom = frame.window
    expected = (COUNTS - black)[top:bottom, left:right]
    np.testing.assert_allclose(frame.linear() * (WHITE - black.max()), expected, 0.011, 1e-3)


def test_black_delta_supports_thousands_of_rows(tmp_path):
    row_deltas = np.arange(2000) % 37
    counts = np.tile(BLACK + row_deltas[:, None], (1, 24))
    assert_linear(
        write_dng_with_tags(tmp_path / "a.dng", counts, make_rational_tag(50716, row_deltas, "2i")),
        counts * 0,
    )


def test_dng_without_corrections_is_not_copied(tmp_path):
    warp = struct.pack(">I8d", 1, 1, 0, 0, 0, 0, 0, 0.5, 0.5)
    tags = [make_rational_tag(50714, [63.5]), make_opcode_tag(2), make_opcode_tag(3, (1, warp))]
    with open_raw(write_dng_with_tags(tmp_path / "a.dng", COUNTS, *tags)) as frame:
        assert frame.mosaic.dtype == np.uint16 and frame.black == (63.5,) * 4


def test_masked_areas_are_used_only_without_black_level(tmp_path):
    stored = np.pad(COUNTS, ((0, 0), (8, 0)), constant_values=70)
    tags = [(50829, "I", 4, (0, 8, HEIGHT, WIDTH + 8)), (50830, "I", 4, (0, 0, HEIGHT, 8))]
    for black_tag, black in ((0, 70), (66, 66)):
        path = write_dng_with_tags(tmp_path / "a.dng", stored, *tags, (50714, "I", 1, black_tag))
        assert_linear(path, (COUNTS - black) / (WHITE - black))


def test_linearization_table_is_applied(tmp_path):
    table = (np.arange(1500) ** 2 // 600).tolist()
    path = write_dng_with_tags(tmp_path / "a.dng", COUNTS, (50712, "H", len(table), table))
    assert_linear(path, (np.take(table, COUNTS) - BLACK) / (WHITE - BLACK))


def test_linear_dng_has_levels_per_plane(tmp_path):
    black = np.array([100, 200, 300])
    white = np.array([2100, 4200, 3300])
    matrix = make_rational_tag(50721, np.linalg.inv(SRGB_TO_XYZ) * [[0.5], [1], [0.8]], "2i")
    tags = [
        make_rational_tag(50714, black),
        (50717, "I", 3, [*white]),
        make_rational_tag(50728, (0.5, 1, 0.8)),
    ]
    counts = np.full((HEIGHT, WIDTH, 3), black + (white - black) // 4)
    path = write_dng_with_tags(tmp_path / "a.dng", counts, *tags, matrix, layout=None)
    assert_linear(path, np.full((HEIGHT, WIDTH), 0.25))
    frame = read_raw(path)
    assert frame.white_balance == pytest.approx((2, 1, 1.25))
    assert frame.daylight_balance == pytest.approx((2, 1, 1.25), rel=0.01)


@given(
    st.integers(0, 99),
    MARGINS,
    st.sampled_from([1, 2, 3]),
    st.sampled_from(list(ORIENTATION_TRANSFORMS)),
)
def test_gain_map_matches_bilinear_interpolation(tmp_path, seed, margin, pitch, orientation):
    rng = np.random.default_rng(seed)
    gains = rng.uniform(1, 4, rng.integers(1, 6, 2))
    spacing = rng.uniform(0.1, 0.5, 2)
    origin = rng.uniform(-0.1, 0.2, 2)
    top, left = rng.integers(0, 5, 2)
    body = pack_area(top, left, HEIGHT - 3, WIDTH + 2, pitch=(pitch, 2))
    body += (
        struct.pack(">2I4dI", *gains.shape, *spacing, *origin, 1) + gains.astype(">f4").tobytes()
    )
    grid_coordinates = (np.dstack([(Y + 0.5) / HEIGHT, (X + 0.5) / WIDTH]) - origin) / spacing
    gain = map_coordinates(gains, grid_coordinates.transpose(2, 0, 1), order=1, mode="nearest")
    expected = LINEAR.copy()
    region = np.s_[top : HEIGHT - 3 : pitch, left::2]
    expected[region] = np.minimum(LINEAR * gain, 1)[region]
    tag = make_opcode_tag(2, (9, body), optional=True)
    path = write_dng_with_tags(
        tmp_path / "a.dng", COUNTS, tag, margin=margin, orientation=orientation
    )
    assert_linear(path, ORIENTATION_TRANSFORMS[orientation](expected))


@pytest.mark.parametrize("layout", [*BAYER_LAYOUTS, None])
def test_stage_3_gain_map_applies_per_color(tmp_path, layout):
    body = pack_area(planes=3) + struct.pack(">2I4dI3f", 1, 1, 1, 1, 0, 0, 3, 2, 1.5, 3)
    gray = np.full((HEIGHT, WIDTH) if layout else (HEIGHT, WIDTH, 3), BLACK + 100)
    frame = read_raw(
        write_dng_with_tags(tmp_path / "a.dng", gray, make_opcode_tag(3, (9, body)), layout=layout)
    )
    np.testing.assert_allclose(frame.linear()[:2, :2] * 4031, [[200, 150], [150, 300]], atol=0.01)


@pytest.mark.parametrize(
    ("stage", "opcode_id", "body", "expected"),
    [
        (3, 3, struct.pack(">7d", 0.5, 0, 0.3, 0, 0, 0.25, 0.5),
         LINEAR * (1 + 0.5 * SQUARED_RADIUS + 0.3 * SQUARED_RADIUS**3)),
        (2, 6, struct.pack(">4I", 1, 2, 29, 45), LINEAR[1:29, 2:45]),
        (1, 7, pack_area() + pack_table(HALVING_TABLE[:2000], ">u2"),
         (COUNTS // 2 - BLACK) / (WHITE - BLACK)),
        (2, 7, pack_area() + pack_table(HALVING_TABLE, ">u2"), LINEAR.clip(0) / 2),
        (1, 8, pack_area() + struct.pack(">I2d", 1, 9, 2),
         (9 + 2 * COUNTS - BLACK) / (WHITE - BLACK)),
        (2, 8, pack_area() + struct.pack(">I3d", 2, 0.1, 0, 2), 0.1 + 2 * LINEAR**2),
        (2, 10, pack_area() + pack_table(ROW_VALUES), LINEAR + ROW_VALUES[Y]),
        (2, 11, pack_area() + pack_table(COLUMN_VALUES), LINEAR + COLUMN_VALUES[X]),
        (2, 12, pack_area(top=1, pitch=(2, 1)) + pack_table(ROW_VALUES[1::2]),
         LINEAR * np.where(Y % 2, ROW_VALUES[Y], 1)),
        (2, 13, pack_area(0, 0, 0, 0) + pack_table(COLUMN_VALUES), LINEAR * COLUMN_VALUES[X]),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)  # fmt: skip
def test_opcode_matches_specification_formula(tmp_path, stage, opcode_id, body, expected):
    assert_linear(
        write_dng_with_tags(tmp_path / "a.dng", COUNTS, make_opcode_tag(stage, (opcode_id, body))),
        expected,
        2e-5,
    )


def test_trim_bounds_preserves_colors(tmp_path):
    mosaic = make_mosaic(np.full((HEIGHT, WIDTH, 3), (3000, 400, 200)))
    trim = make_opcode_tag(3, (6, struct.pack(">4I", 1, 2, 29, 45)))
    frame = read_raw(write_dng_with_tags(tmp_path / "a.dng", mosaic, trim))
    np.testing.assert_allclose(frame.mosaic[:2, :2], [[3000, 400], [400, 200]], atol=0.01)


@pytest.mark.parametrize(
    "entry", [(4, struct.pack(">II", 0, 0)), (5, struct.pack(">9I", 0, 1, 1, 2, 4, 7, 14, 34, 15))]
)
def test_bad_pixels_are_interpolated_from_same_color(tmp_path, entry):
    expected = make_mosaic(np.full((HEIGHT, WIDTH, 3), (3000, 400, 200)))
    defective = expected.copy()
    defective[0, 0] = defective[5:, 10] = 0  # the opcode's coordinates include the margin
    frame = read_raw(
        write_dng_with_tags(tmp_path / "a.dng", defective, make_opcode_tag(1, entry), margin=(2, 4))
    )
    np.testing.assert_array_equal(frame.mosaic[2:, 6:], expected[2:, 6:])
    assert frame.mosaic[0, 0] > 0


@pytest.mark.parametrize("optional", [True, False])
def test_radial_warp_is_measured_but_not_applied(tmp_path, optional):
    warp = struct.pack(">I8d", 1, 1, -0.1, 0, 0, 0, 0, 0.5, 0.5)
    path = write_dng_with_tags(
        tmp_path / "a.dng", COUNTS, make_opcode_tag(3, (1, warp), optional=optional)
    )
    assert_linear(path, LINEAR)
    assert read_raw(path).lens_warp == pytest.approx(0.1 * np.hypot(16, 24))


def test_unknown_opcode_is_skipped_only_if_optional(tmp_path):
    assert_linear(
        write_dng_with_tags(
            tmp_path / "a.dng", COUNTS, make_opcode_tag(2, (77, b""), optional=True)
        ),
        LINEAR,
    )
    with pytest.raises(RawError, match="requires opcode 77.*DNG Converter"):
        read_raw(write_dng_with_tags(tmp_path / "a.dng", COUNTS, make_opcode_tag(2, (77, b""))))


@given(
    st.integers(1, 3), st.integers(1, 14), st.lists(st.integers(0, 3) | st.integers(0, 2**32 - 1))
)
def test_damaged_opcode_raises_only_raw_error(tmp_path, stage, opcode_id, words):
    body = (pack_area() if opcode_id > 6 else b"") + np.array(words + [1] * 16, ">u4").tobytes()
    try:
        frame = read_raw(
            write_dng_with_tags(
                tmp_path / "a.dng", COUNTS, make_opcode_tag(stage, (opcode_id, body))
            )
        )
        assert np.isfinite(frame.linear()).all()
    except RawError as error:
        assert "a.dng" in str(error)


@pytest.mark.parametrize(
    ("tags", "name"),
    [
        ([(50975, "H", 1, 2)], "RowInterleaveFactor"),
        ([(50711, "H", 1, 3)], "CFALayout"),
        ([(33421, "H", 2, (4, 4)), (33422, "B", 16, [0, 1, 2, 1] * 4)], "4×4 color filter"),
    ],
)
def test_unsupported_feature_error_names_feature(tmp_path, tags, name):
    with pytest.raises(RawError, match=name):
        read_raw(write_dng_with_tags(tmp_path / "a.dng", COUNTS, *tags))


def test_multi_frame_dng_reports_frame_count(tmp_path):
    tags = [(50706, "B", 4, (1, 4, 0, 0)), (33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
    with tifffile.TiffWriter(tmp_path / "a.dng") as tiff:
        for _ in range(3):
            tiff.write(COUNTS.astype("u2"), photometric=32803, extratags=tags, metadata=None)
    with pytest.raises(RawError, match="contains 3 frames"):
        read_raw(tmp_path / "a.dng")


@pytest.mark.parametrize("orientation", ORIENTATION_TRANSFORMS)
@pytest.mark.parametrize("margin", [(0, 0), (3, 5)])
def test_crops_are_upright_with_user_crop_first(tmp_path, orientation, margin):
    tags = [(50719, "I", 2, (0, 2)), (50720, "I", 2, (WIDTH, 24))]
    tags += [make_rational_tag(51125, (0, 0.25, 0.5, 0.875))]
    path = write_dng_with_tags(
        tmp_path / "a.dng", COUNTS, *tags, orientation=orientation, margin=margin
    )
    expected = []
    for region in (np.s_[2:14, 12:42], np.s_[2:26]):
        mask = np.zeros((HEIGHT, WIDTH))
        mask[region] = 1
        y, x = np.nonzero(ORIENTATION_TRANSFORMS[orientation](mask))
        expected.append((x.min(), y.min(), x.max() + 1, y.max() + 1))
    assert read_raw(path).camera_crops == tuple(expected)


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("scale", [(2, 1), (1, 1.5)])
def test_non_square_pixels_are_resampled(tmp_path, scale, orientation):
    mosaic = make_mosaic(make_red_patch_image(HEIGHT, WIDTH, (8, 6, 28, 18)))
    tags = [make_rational_tag(50718, scale), (50719, "I", 2, (8, 6)), (50720, "I", 2, (20, 12))]
    path = write_dng_with_tags(tmp_path / "a.dng", mosaic, *tags, orientation=orientation)
    with rawpy.imread(str(path)) as raw:
        image = raw.postprocess()
    y, x = np.nonzero(image[..., 0] > image[..., 2])
    expected = (x.min(), y.min(), x.max() + 1, y.max() + 1)
    frame = read_raw(path)
    assert frame.sensor_size == image.shape[:2]
    np.testing.assert_allclose(
        find_red_patch_box(frame.mosaic) + frame.window[:2] * 2, expected, atol=2
    )
    np.testing.assert_allclose(frame.camera_crops[0], expected, atol=2)


@pytest.mark.parametrize(("xy", "matrix_index"), [((0.4476, 0.4074), 0), ((0.3127, 0.3290), 1)])
def test_as_shot_white_xy_sets_white_balance(tmp_path, xy, matrix_index):
    matrices = [np.diag([0.7, 1, 0.9]) + 0.05, np.diag([0.5, 1, 0.6]) + 0.1]
    tags = [make_rational_tag(50721 + n, matrix, "2i") for n, matrix in enumerate(matrices)]
    tags += [(50778, "H", 1, 17), (50779, "H", 1, 21), make_rational_tag(50729, xy)]
    frame = read_raw(
        write_dng_with_tags(
            tmp_path / "a.dng", COUNTS, *tags, make_rational_tag(50727, (1.2, 1, 1))
        )
    )
    neutral = matrices[matrix_index] @ (*xy, 1 - sum(xy)) * (1.2, 1, 1)
    np.testing.assert_allclose(frame.white_balance, neutral[1] / neutral, rtol=0.005)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize("predictor", [None, 3, 34894])
def test_float_dng_preserves_dynamic_range(tmp_path, dtype, predictor):
    signal = (2.0 ** np.random.default_rng(0).uniform(-13, 2, (HEIGHT, WIDTH))).astype(dtype)
    tags = [(50706, "B", 4, (1, 4, 0, 0)), (33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
    tags += [(271, "s", 0, "Test"), (272, "s", 0, "Sensor"), (50717, "I", 1, 1)]
    path = tmp_path / "a.dng"
    tiff_options = {"photometric": 32803, "extratags": tags}

    def encode_tile(tile, step):
        data = tile.astype(">" + dtype).view(np.uint8).reshape(32, 32, -1)
        rows = data.swapaxes(1, 2).reshape(32, -1)
        return zlib.compress(
            np.hstack([rows[:, :step], rows[:, step:] - rows[:, :-step]]).tobytes()
        )

    if predictor:
        tiles = np.hsplit(np.pad(signal, ((0, 0), (0, 16))), 2)
        encoded_tiles = iter([encode_tile(tile, 1 if predictor == 3 else 2) for tile in tiles])
        tile_options = {"shape": signal.shape, "dtype": dtype.replace("f", "i"), "tile": (32, 32)}
        tifffile.imwrite(
            path, encoded_tiles, compression=8, predictor=2, **tile_options, **tiff_options
        )
        with tifffile.TiffFile(path, mode="r+") as tiff:
            tiff.pages[0].tags[317].overwrite(predictor)
            tiff.pages[0].tags[339].overwrite(3)
            tiff.pages[0].tags[325].overwrite(tiff.pages[0].databytecounts, dtype=4)
    else:
        tifffile.imwrite(path, signal, **tiff_options)
    expected = signal.astype(float) / float(signal.max())
    with rawpy.imread(str(path)) as raw:
        np.testing.assert_allclose(raw.raw_image / raw.white_level, expected, atol=1e-4)
    np.testing.assert_allclose(read_raw(path).linear(), expected, rtol=1e-5)


@pytest.mark.parametrize("subifds", [None, 1])
def test_raw_image_is_found_after_preview(tmp_path, subifds):
    tags = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2)), DOUBLE_GAIN_TAG]
    tags += [(50714, "I", 1, BLACK), (50717, "I", 1, WHITE)]
    with tifffile.TiffWriter(tmp_path / "a.dng") as tiff:
        tiff.write(
            np.zeros((16, 24, 3), "u1"), subfiletype=1, subifds=subifds, extratags=CAMERA_ID_TAGS
        )
        tiff.write(COUNTS.astype("u2"), photometric=32803, extratags=tags)
    assert_linear(tmp_path / "a.dng", 2 * LINEAR)


def test_invalid_tag_is_skipped_or_reported_individually(tmp_path):
    path = write_dng_with_tags(
        tmp_path / "a.dng", COUNTS, DOUBLE_GAIN_TAG, (51041, "s", 0, "0.001 0.00001")
    )
    assert_linear(path, 2 * LINEAR)
    entry = struct.pack("<HH", 51009, 7)
    path.write_bytes(path.read_bytes().replace(entry, struct.pack("<HH", 51009, 99)))
    with pytest.raises(RawError, match="a.dng.*OpcodeList2"):
        read_raw(path)
    with pytest.raises(RawError, match="a.dng.*BlackLevel"):
        read_raw(write_dng_with_tags(path, COUNTS, (50714, "s", 0, "64")))


@pytest.mark.parametrize("terms", [(0.02, 0), (0, -0.02)])
def test_tangential_warp_is_measured(tmp_path, terms):
    warp = struct.pack(">I8d", 1, 1, 0, 0, 0, *terms, 0.5, 0.5)
    frame = read_raw(
        write_dng_with_tags(tmp_path / "a.dng", COUNTS[:24, :32], make_opcode_tag(3, (1, warp)))
    )
    corner_component = (
        0.6 if terms[0] else 0.8
    )  # the corner is (0.8, 0.6), 20 pixels from the center
    assert frame.lens_warp == pytest.approx(20 * 0.02 * np.hypot(0.96, 1 + 2 * corner_component**2))


@pytest.mark.parametrize(
    ("attributes", "elements", "crops", "is_rotated"),
    [
        (f'c:HasCrop="True" {CROP_EDGES} c:CropAngle="0"', SNAPSHOT, [(14, 16, 34, 28)], False),
        ("", "<c:HasCrop>True</c:HasCrop><c:CropLeft>0.5</c:CropLeft>", [(24, 4, 44, 28)], False),
        (f'c:HasCrop="False" {CROP_EDGES}', SNAPSHOT, [], False),
        (f'c:HasCrop="True" {CROP_EDGES} c:CropAngle="-2.5"', "", [], True),
        ('c:HasCrop="True"', "<broken", [], True),
    ],
)
def test_xmp_crop_is_parsed(tmp_path, attributes, elements, crops, is_rotated):
    xmp = (
        '<?xpacket begin="\ufeff"?><r:RDF xmlns:r="http://www.w3.org/1999/02/22-rdf-syntax-ns#" '
        'xmlns:c="http://ns.adobe.com/camera-raw-settings/1.0/">'
        f'<r:Description {attributes}>{elements}</r:Description></r:RDF> <?xpacket end="w"?>\0'
    ).encode()
    tags = [(700, "B", len(xmp), xmp), (50719, "I", 2, (4, 4)), (50720, "I", 2, (40, 24))]
    frame = read_raw(write_dng_with_tags(tmp_path / "a.dng", COUNTS, *tags))
    assert frame.camera_crops == (*crops, (4, 4, 44, 28)) and frame.has_turned_crop == is_rotated


@given(MARGINS, MARGINS, st.integers(1, 3))
def test_linear_dng_preserves_colors_with_margins_and_trims(tmp_path, margin, trim, period):
    rng = np.random.default_rng(0)
    counts = rng.integers(200, 1000, (HEIGHT, WIDTH, 3))
    black = rng.integers(50, 90, (period, period, 3))
    white = np.array([3000, 4000, 3500])
    tags = [
        (50713, "H", 2, (period,) * 2),
        make_rational_tag(50714, black),
        (50717, "I", 3, [*white]),
    ]
    gains = pack_area(0, 0, 0, 0, planes=3) + struct.pack(
        ">2I4dI3f", 1, 1, 1, 1, 0, 0, 3, 2, 1.5, 3
    )
    tags += [
        make_opcode_tag(2, (6, struct.pack(">4I", *trim, HEIGHT, WIDTH))),
        make_opcode_tag(3, (9, gains)),
    ]
    expected = (counts - black[Y % period, X % period]) / (white - black.max((0, 1))) * (2, 1.5, 3)
    path = write_dng_with_tags(tmp_path / "a.dng", counts, *tags, layout=None, margin=margin)
    assert_linear(path, make_mosaic(expected[trim[0] :, trim[1] :]))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [("u2", {}), ("f4", {}), ("f4", {"rowsperstrip": 75}), ("f4", {"tile": (80, 48)})],
)
def test_linear_dng_peak_memory_is_below_three_float_planes(tmp_path, dtype, options):
    white = 4095 if dtype == "u2" else 1
    planes = (np.random.default_rng(0).random((2000, 200, 3)) * white / 2).astype(dtype)
    tags = [*CAMERA_ID_TAGS, (50717, "I", 3, (white,) * 3)]
    tags += [make_opcode_tag(3, (3, struct.pack(">7d", 0, 0, 0, 0, 0, 0.5, 0.5)))]
    tiff_options = {"photometric": 34892, "planarconfig": "contig", "extratags": tags}
    tifffile.imwrite(tmp_path / "a.dng", planes, **tiff_options, **options)
    tracemalloc.start()
    frame = read_raw(tmp_path / "a.dng")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * frame.mosaic.size
    np.testing.assert_allclose(frame.linear(), make_mosaic(planes) / white, atol=1e-6)
