"""Frames and state dicts for the tests of the `adaptive` front-end."""

import numpy as np
import pytest

from tests.support.helpers import make_frame


def mark_unmet_tolerance(*values, reason):
    """Return `values` as test parameters for which an assertion is expected to fail."""
    mark = pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason)
    return pytest.param(*values, marks=mark)


def remove_tone_network(state_dict):
    """Return `state_dict` as a front-end with the morphological tone mapper saves it."""
    return {key: value for key, value in state_dict.items() if "tone.network." not in key}


def make_half_shaded_frame(reflectance, stops):
    """Return a 24-bit gray frame: `reflectance` on the left, and `stops` darker on the right."""
    photons_at_white = 2**27
    radiance = np.hstack([reflectance, reflectance * 2.0**-stops])
    photons = np.random.default_rng(0).poisson(radiance * photons_at_white)
    counts = photons * (2**24 / photons_at_white)
    return make_frame(counts.astype(np.float32), white=2**24, white_balance=(1.0, 1.0, 1.0))
