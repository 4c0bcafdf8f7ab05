"""Tests of the parser of front-end specifications."""

import sys

import pytest

from rawdet import RawError
from rawdet.frontends.spec import FrontendSpec, parse_frontend_spec
from tests.support.helpers import REPOSITORY_ROOT, run_subprocess


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rgb_denoised", FrontendSpec("rgb_denoised", {}, {})),
        ("adaptive, denoise = False", FrontendSpec("adaptive", {"denoise": False}, {})),
        (
            "custom,size=(1,2),mode='a=b'",
            FrontendSpec("custom", {"size": (1, 2), "mode": "a=b"}, {}),
        ),
        ("rgb,SEED=0", FrontendSpec("rgb", {}, {"SEED": "0"})),
        ("erf,SOLVER.STEPS=(1,2),mu=0", FrontendSpec("erf", {"mu": 0}, {"SOLVER.STEPS": "(1,2)"})),
    ],
)
def test_parse_frontend_spec_splits_options_and_overrides(text, expected):
    assert parse_frontend_spec(text, allow_config_overrides=True) == expected


def test_parse_frontend_spec_treats_capitalized_key_as_option_by_default():
    assert parse_frontend_spec("custom,K=3") == FrontendSpec("custom", {"K": 3}, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("adaptive,denoise", "options are KEY=VALUE"),
        ("denoise=False", "expected NAME"),
        ("adaptive,denoise=no", "denoise must be a Python literal.*got 'no'"),
        ("adaptive,denoise=", "denoise must be a Python literal.*got ''"),
        ("rgb,denoise=True", "rgb takes no options, got denoise"),
        ("gamma,SOLVER.BASE_LR=1", "got SOLVER.BASE_LR.*rawdet compare"),
    ],
)
def test_parse_frontend_spec_rejects_malformed_text(text, message):
    with pytest.raises(RawError, match=message):
        parse_frontend_spec(text)


def test_frontend_spec_does_not_import_torch():
    code = "import sys, rawdet.frontends.spec; print('torch' in sys.modules)"
    assert run_subprocess([sys.executable, "-c", code], cwd=REPOSITORY_ROOT).stdout == "False\n"
