"""Exporting a curve front-end as a lookup table, for use in camera hardware."""

from __future__ import annotations

import torch

from rawdet.frontends.curves import CurveFrontend


def format_lookup_table(frontend: CurveFrontend, bits: int) -> str:
    """Return the curve as CSV text, with the columns `count` and `output`.

    Args:
        frontend: the front-end to sample. It is converted to float64 in place.
        bits: the input's bit depth. Counts range from 0 at black to 2**bits - 1 at white.
    """
    values = frontend.double().curve(torch.linspace(0, 1, 2**bits, dtype=torch.float64)).tolist()
    rows = (f"{count},{value:.8g}\n" for count, value in enumerate(values))
    return "count,output\n" + "".join(rows)
