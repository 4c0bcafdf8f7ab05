"""Linear demosaicing of (N, 1, H, W) RGGB mosaics of even height and width.

A cell is one 2×2 RGGB block, and a site is one of the four positions in a cell.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rawdet.raw.frame import SITES

Kernel = list[list[float]]

# Each table has three kernels, scaled by 8. They interpolate green at a red or blue site, a color
# from its left and right neighbors, and red at a blue site.
BILINEAR_KERNELS: tuple[Kernel, ...] = (
    [[0, 2, 0], [2, 0, 2], [0, 2, 0]],
    [[0, 0, 0], [4, 0, 4], [0, 0, 0]],
    [[2, 0, 2], [0, 0, 0], [2, 0, 2]],
)

# Malvar, He and Cutler, ICASSP 2004. These kernels require a white-balanced mosaic.
GRADIENT_CORRECTED_KERNELS: tuple[Kernel, ...] = (
    [[0, 0, -1, 0, 0], [0, 0, 2, 0, 0], [-1, 2, 4, 2, -1], [0, 0, 2, 0, 0], [0, 0, -1, 0, 0]],
    [[0, 0, 0.5, 0, 0], [0, -1, 0, -1, 0], [-1, 4, 5, 4, -1], [0, -1, 0, -1, 0], [0, 0, 0.5, 0, 0]],
    [[0, 0, -1.5, 0, 0], [0, 2, 0, 2, 0], [-1.5, 0, 6, 0, -1.5], [0, 2, 0, 2, 0],
     [0, 0, -1.5, 0, 0]],
)  # fmt: skip


def build_cell_kernels(table: tuple[Kernel, ...]) -> Tensor:
    """Expand a table of interpolation kernels into stride-2 kernels for `filter_cells`.

    Args:
        table: `BILINEAR_KERNELS` or `GRADIENT_CORRECTED_KERNELS`.

    Returns:
        (3, 4, K, K), one kernel for each output color and each site of a cell.
    """
    green, horizontal, diagonal = torch.tensor(table, dtype=torch.float32) / 8
    identity = F.pad(torch.ones(1, 1), (len(green) // 2,) * 4)
    kernels_by_color = (
        (identity, horizontal, horizontal.T, diagonal),
        (green, identity, identity, green),
        (diagonal, horizontal.T, horizontal, identity),
    )
    kernels = [
        F.pad(kernel, (column, 1 - column, row, 1 - row))
        for site_kernels in kernels_by_color
        for (row, column), kernel in zip(SITES, site_kernels, strict=True)
    ]
    return torch.stack(kernels).unflatten(0, (3, 4))


def filter_cells(mosaic: Tensor, kernels: Tensor) -> Tensor:
    """Apply each of `kernels` at the center of each cell.

    Args:
        mosaic: (N, 1, H, W).
        kernels: (C, K, K), with K even.

    Returns:
        (N, C, H/2, W/2).
    """
    radius = int(kernels.shape[-1]) // 2 - 1
    padded = F.pad(mosaic, (radius,) * 4, mode="reflect")  # preserves the Bayer phase
    return F.conv2d(padded, kernels[:, None].to(mosaic.dtype), stride=2)


class BilinearDemosaic(nn.Module):
    """Bilinear interpolation from an (N, 1, H, W) mosaic to (N, 3, H, W) RGB."""

    kernels: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer(
            "kernels", build_cell_kernels(BILINEAR_KERNELS).flatten(0, 1), persistent=False
        )

    def forward(self, mosaic: Tensor) -> Tensor:
        return F.pixel_shuffle(filter_cells(mosaic, self.kernels), 2)


def pack_bayer_planes(mosaic: Tensor) -> Tensor:
    """Return the R, G, G and B planes of `mosaic` as (N, 4, H/2, W/2)."""
    return torch.cat([mosaic[..., row::2, column::2] for row, column in SITES], 1)


def demosaic_half_size(mosaic: Tensor) -> Tensor:
    """Return the red, mean green and blue of each cell of `mosaic` as (N, 3, H/2, W/2)."""
    red, green1, green2, blue = (mosaic[..., row::2, column::2] for row, column in SITES)
    return torch.cat([red, (green1 + green2) / 2, blue], 1)
