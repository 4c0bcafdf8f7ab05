"""Tests for the `format` field of `Sensor`, and its consistency with the other fields."""

import numpy as np
import pytest

from rawdet import RawError, Sensor, read_raw

COUNTS = np.random.default_rng(0).integers(0, 4096, (8, 12))
KNEES = [[1023, 1023], [2559, 4095], [3455, 32767], [3967, 65535]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("SRGGB10_CSI2P", ("RGGB", "mipi10", 1023)),
        ("V4L2_PIX_FMT_SGBRG14P", ("GBRG", "mipi14", 16383)),
        ("sbggr12", ("BGGR", "uint16", 4095)),
        ("pgAA", ("GRBG", "mipi10", 1023)),
        ("pGAA", ("GBRG", "mipi10", 1023)),
        ("BA81", ("BGGR", "uint8", 255)),
        ("BA10", ("GRBG", "uint16", 1023)),
        ("Y10 ", ("mono", "uint16", 1023)),
        ("R12_CSI2P", ("mono", "mipi12", 4095)),
        ("BayerRG12p", ("RGGB", "12p", 4095)),
        ("BayerGB12Packed", ("GBRG", "12Packed", 4095)),
        ("BayerGR8", ("GRBG", "uint8", 255)),
        ("Mono10p", ("mono", "10p", 1023)),
        ("BayerRG24", ("RGGB", "uint24", 2**24 - 1)),
        ("bayer_grbg16", ("GRBG", "uint16", 65535)),
    ],
)
def test_sensor_format_implies_layout_packing_and_white(name, expected):
    sensor = Sensor(format=name, black=0)
    assert (sensor.layout, sensor.packing, sensor.white) == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": "BGGR_PISP_COMP1"}, "BGGR_PISP_COMP1.*compressed"),
        ({"format": "SRGGB10DPCM8"}, "compressed"),
        ({"format": "aRA8"}, "compressed"),
        ({"format": "SRGGB10_IPU3"}, "packing that is not supported"),
        ({"format": "SRGGB10_1X10"}, "bus"),
        ({"format": "YUYV"}, "processed"),
        ({"format": "bgr8"}, "processed"),
        ({"format": "PGAA"}, "not known"),
        ({"layout": "BGGR"}, "`layout` is BGGR.*means RGGB"),
        ({"layout": "BCCR"}, "`layout` is BCCR"),
        ({"packing": "mipi12"}, "`packing` is mipi12.*means uint16"),
        ({"white": 65536}, "`white`.*at most 65535"),
        ({"format": "SRGGB12P", "white": 65535}, "`white`.*at most 4095"),
        ({"format": "SRGGB12P", "byte_order": "big"}, "`byte_order`"),
        ({"black": None}, "lacks black"),
        ({"knees": [[1023, 1023], [65535, 3967]]}, "`knees` must be"),
        ({"knees": KNEES[::-1]}, "`knees` must be"),
        ({"knees": KNEES, "white": 4095}, "`knees` end at the stored value 3967"),
    ],
)
def test_sensor_rejects_invalid_fields(fields, message):
    with pytest.raises(RawError, match=message):
        Sensor(**{"format": "SRGGB12", "black": 0} | fields)


def test_sensor_format_accepts_compatible_overrides(tmp_path):
    assert Sensor(format="SGRBG12", layout="CRBC", black=0, white=4000).white == 4000
    (tmp_path / "a.raw").write_bytes(COUNTS.astype(">u2").tobytes())
    text = "format: bayer_rggb16\nbyte_order: big\nblack: 0\nwidth: 12\nheight: 8\n"
    (tmp_path / "sensor.yaml").write_text(text)
    np.testing.assert_array_equal(read_raw(tmp_path / "a.raw").mosaic, COUNTS)


def test_sensor_repr_is_stable_for_fingerprints():
    assert repr(Sensor("RGGB", 1, 9)) == (
        "Sensor(layout='RGGB', black=(1.0, 1.0, 1.0, 1.0), white=9.0, width=None, height=None, "
        "packing=None, byte_order='little', offset=0, stride=None, planes=None, orientation=1, "
        "white_balance=None, color_matrix=None, noise=None)"
    )
    assert repr(Sensor("RGGB", 1, 9, knees=[[9, 90]])) != repr(Sensor("RGGB", 1, 9))
