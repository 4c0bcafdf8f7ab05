"""Tests of building front-ends by name."""

import sys

import pytest

from rawdet import RawError, build_frontend
from tests.support.helpers import REPOSITORY_ROOT, run_subprocess


def test_build_frontend_rejects_unknown_name():
    with pytest.raises(RawError, match="'nope'.*yeo_johnson"):
        build_frontend("nope")


def test_build_frontend_rejects_unknown_option():
    with pytest.raises(RawError, match="'ram'.*rescale"):
        build_frontend("ram", rescale=False)


@pytest.mark.slow
def test_build_frontend_does_not_require_detectron2_or_rawpy():
    code = (
        "import sys; sys.modules.update(detectron2=None, rawpy=None);"
        "import rawdet, torch;"
        "print(tuple(rawdet.build_frontend('adaptive')(torch.rand(2, 1, 32, 32)).shape))"
    )
    process = run_subprocess([sys.executable, "-c", code], cwd=REPOSITORY_ROOT)
    assert process.stdout == "(2, 3, 32, 32)\n"
