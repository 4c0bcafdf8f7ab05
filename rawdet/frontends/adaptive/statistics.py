"""The brightness, color and noise statistics of the `adaptive` front-end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rawdet.frontends.adaptive.graphs import GAIN_CELL_SIZE
from rawdet.frontends.demosaic import pack_bayer_planes
from rawdet.raw.color import MAX_COLOR_MATRIX_ENTRY, MAX_WHITE_BALANCE_GAIN
from rawdet.raw.noise import NOISE_BLOCK_SIZE, fit_noise_model

MAX_RELATIVE_LEVEL = 16.0
"""The clipping level in multiples of the highlight level, which limits the effect of hot pixels."""

SAMPLE_GRID_SIZE = 48
"""The height and width of the grid on which statistics are sampled, at any frame size."""

_HIGHLIGHT_RANK = SAMPLE_GRID_SIZE * SAMPLE_GRID_SIZE // 100  # the 99th percentile
_ROWS_PER_BAND = 16 * NOISE_BLOCK_SIZE


@dataclass(frozen=True)
class FrameMeasurements:
    """The levels and the noise of N frames, on the scale where the highlight level is 1.

    Attributes:
        cell_colors: (N, 3, ceil(H/4), ceil(W/4)) camera RGB, from `measure_blocks`.
        block_mean: the means from `compute_block_moments`.
        block_variance: the variances from `compute_block_moments`.
        shot_gain: (N, 1), from `estimate_noise_parameters`.
        read_variance: (N, 1), from `estimate_noise_parameters`.
        min_variance: (N, 1), from `compute_min_variance`.
    """

    cell_colors: Tensor
    block_mean: Tensor
    block_variance: Tensor
    shot_gain: Tensor
    read_variance: Tensor
    min_variance: Tensor


def compute_luma(colors: Tensor) -> Tensor:
    """Return the (N, 1, H, W) mean of a Bayer cell for the (N, 3, H, W) camera RGB `colors`."""
    red, green, blue = colors.split(1, 1)
    return (red + blue) / 4 + green / 2


def sample_uniform_grid(image: Tensor, grid_size: int, cell_size: int = 1) -> Tensor:
    """Select evenly spaced square cells of `image`.

    Nearest-neighbor resizing is avoided because ONNX runtimes select other pixels at some sizes.

    Args:
        image: (N, C, H, W).
        grid_size: the number of cells along each axis.
        cell_size: the height and width of a cell, in pixels.

    Returns:
        (N, C, grid_size * cell_size, grid_size * cell_size).
    """
    grid_indices = torch.arange(grid_size, dtype=torch.float32, device=image.device)
    cell_offsets = torch.arange(cell_size, device=image.device)
    for axis in (2, 3):
        # Adding a float tensor makes the arithmetic on the shape traceable.
        stride = (torch.zeros_like(grid_indices[0]) + image.shape[axis] // cell_size) / grid_size
        starts = (grid_indices * stride).long() * cell_size
        image = image.index_select(axis, (starts[:, None] + cell_offsets).flatten())
    return image


def sample_colors(mosaic: Tensor) -> Tensor:
    """Sample non-negative camera RGB from the (N, 1, H, W) `mosaic` on a uniform grid.

    Each sample averages four Bayer cells, excluding the brightest value, which may be a hot pixel.

    Returns:
        (N, 3, SAMPLE_GRID_SIZE²).
    """
    planes = pack_bayer_planes(sample_uniform_grid(mosaic, 2 * SAMPLE_GRID_SIZE, cell_size=2))
    means = (4 * F.avg_pool2d(planes, 2) - F.max_pool2d(planes, 2)) / 3
    red, green1, green2, blue = means.flatten(2).unbind(1)
    return torch.stack([red, (green1 + green2) / 2, blue], 1).clamp(min=0)


def compute_highlight_level(brightness: Tensor) -> Tensor:
    """Return the (N, 1) 99th percentile of the (N, SAMPLE_GRID_SIZE²) `brightness` samples."""
    return brightness.topk(_HIGHLIGHT_RANK, dim=1).values[:, -1:]


def measure_blocks(mosaic: Tensor, highlight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Reduce `mosaic` to each gain cell's mean RGB, and the results of `compute_block_moments`.

    This is the only statistic that reads every pixel. Bands of whole blocks can be measured apart.
    """
    return _compute_cell_colors(mosaic.detach()), *compute_block_moments(mosaic, highlight)


def _split_into_bands(mosaic: Tensor) -> Sequence[Tensor]:
    """Return bands of rows, which avoid several full copies of a 100 MP frame."""
    return [mosaic] if torch.jit.is_tracing() else mosaic.split(_ROWS_PER_BAND, 2)


def _compute_cell_colors(mosaic: Tensor) -> Tensor:
    """Return the (N, 3, ceil(H/4), ceil(W/4)) mean RGB of each gain cell of `mosaic`."""
    red, green, blue = torch.eye(3, dtype=mosaic.dtype, device=mosaic.device).split(1, 1)
    repeat_count = GAIN_CELL_SIZE // 2
    kernels = torch.cat([red, green / 2, green / 2, blue], 1).view(3, 1, 2, 2)
    kernels = kernels.repeat(1, 1, repeat_count, repeat_count) / repeat_count**2
    band_colors = []
    for band in _split_into_bands(mosaic):
        # Repeating the last Bayer cells completes any partial gain cell.
        band = torch.cat([band, band[..., -2:, :]], 2)
        band = torch.cat([band, band[..., -2:]], 3)
        band_colors.append(F.conv2d(band, kernels, stride=GAIN_CELL_SIZE))
    return torch.cat(band_colors, 2)


def suppress_hot_cells(cell_colors: Tensor) -> Tensor:
    """Limit (N, 3, h, w) `cell_colors` to 1.5 times the level of the brightest 2×2 cells."""
    red, green, blue = cell_colors.split(1, 1)
    eroded = -F.max_pool2d(-torch.maximum(torch.maximum(red, green), blue), 2, 1, 1)
    return torch.minimum(cell_colors, 1.5 * eroded.amax((2, 3), keepdim=True).relu())


def compute_block_moments(mosaic: Tensor, highlight: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the mean and high-frequency variance of each block of `NOISE_BLOCK_SIZE`² pixels.

    Args:
        mosaic: (N, 1, H, W), linear.
        highlight: (N, 1), the level that is normalized to 1.

    Returns:
        The block means and the block variances, each (N, 1, block rows, block columns).
    """
    band_moments = []
    for band in _split_into_bands(mosaic):
        if not torch.jit.is_tracing() and band.shape[2] < 4:
            continue
        band = (band / highlight[..., None, None]).clamp(-MAX_RELATIVE_LEVEL, MAX_RELATIVE_LEVEL)
        level_sum = band.new_zeros(())
        energy_sum = level_sum
        # The diagonal Haar detail of four same-color pixels in adjacent cells.
        for row in (0, 1):
            lower_rows = band[..., row + 2 :: 4, :]
            vertical_detail = lower_rows - band[..., row:-2:4, :]
            diagonal_detail = vertical_detail[..., 2:] - vertical_detail[..., :-2]
            level_sum = level_sum + lower_rows[..., 2:]
            energy_sum = energy_sum + diagonal_detail * diagonal_detail
        sums = torch.cat([level_sum, energy_sum], 1)
        band_moments.append(
            F.avg_pool2d(sums, (NOISE_BLOCK_SIZE // 4, NOISE_BLOCK_SIZE), ceil_mode=True)
        )
    level_sum, energy_sum = torch.cat(band_moments, 2).split(1, 1)
    return level_sum / 2, energy_sum / 8


def estimate_noise_parameters(block_mean: Tensor, block_variance: Tensor) -> tuple[Tensor, Tensor]:
    """Fit the model `variance = shot_noise_gain * level + read_noise_variance`.

    Args:
        block_mean: the means from `compute_block_moments`.
        block_variance: the variances from `compute_block_moments`.

    Returns:
        The shot noise gain and the read noise variance, each (N, 1).
    """
    return fit_noise_model(
        sample_uniform_grid(block_mean, SAMPLE_GRID_SIZE).flatten(1),
        sample_uniform_grid(block_variance, SAMPLE_GRID_SIZE).flatten(1),
    )


def compute_min_variance(block_mean: Tensor, block_variance: Tensor) -> Tensor:
    """Return the (N, 1) lowest variance of a dark, non-constant area, or 1 if there is none.

    Args:
        block_mean: the means from `compute_block_moments`.
        block_variance: the variances from `compute_block_moments`.
    """
    dark_variance = torch.where((block_mean < 0.25) & (block_variance > 0), block_variance, 1.0)
    area_variance = F.avg_pool2d(sample_uniform_grid(dark_variance, SAMPLE_GRID_SIZE), 4)
    return area_variance.flatten(1).amin(1, keepdim=True)


def estimate_noise_fraction(
    block_mean: Tensor, block_variance: Tensor, shot_noise_gain: Tensor, read_noise_variance: Tensor
) -> Tensor:
    """Estimate the fraction of the fitted variance that is noise rather than texture.

    The variance that remains in the smoothest areas is attributed to noise.

    Args:
        block_mean: the means from `compute_block_moments`.
        block_variance: the variances from `compute_block_moments`.
        shot_noise_gain: (N, 1), from `estimate_noise_parameters`.
        read_noise_variance: (N, 1), from `estimate_noise_parameters`.

    Returns:
        (N, 1) values in [0, 1]. The value for a constant frame is 0.
    """
    mean = sample_uniform_grid(block_mean, SAMPLE_GRID_SIZE)
    variance = sample_uniform_grid(block_variance, SAMPLE_GRID_SIZE)
    fitted_variance = (
        shot_noise_gain[..., None, None] * mean.clamp(min=0)
        + read_noise_variance[..., None, None]
        + 1e-20
    )
    is_valid = (mean < 0.8) & (variance > 0)  # neither clipped nor constant
    ratios = F.avg_pool2d(torch.where(is_valid, variance / fitted_variance, 1.0), 2).flatten(1)
    lowest_ratios = ratios.topk(SAMPLE_GRID_SIZE * SAMPLE_GRID_SIZE // 200, largest=False).values
    noise_fraction = (1.4 * lowest_ratios.mean(1, keepdim=True)).clamp(max=1)
    return noise_fraction * (variance.flatten(1).amax(1, keepdim=True) > 0)


def resolve_white_balance(color: Tensor | None, samples: Tensor) -> Tensor:
    """Return the (N, 3) gains in `color`, normalized to a minimum of 1.

    Missing or invalid gains are estimated from `samples`.

    Args:
        color: (N, 4, 3), from `RawFrame.color`.
        samples: (N, 3, K) non-negative linear camera RGB.
    """
    # "Shades of gray" (Finlayson and Trezzi, 2004), between the gray-world and white-patch methods.
    illuminant = (samples.square().mean(2) + 1e-6).sqrt()
    gains = (illuminant[:, 1:2] / illuminant).clamp(1 / 3, 3)
    if color is not None:
        color = color.to(samples)
        metadata_gains = color[:, 0] / color[:, 0, 1:2]
        is_valid_gain = (
            (metadata_gains >= 1 / MAX_WHITE_BALANCE_GAIN)
            & (metadata_gains <= MAX_WHITE_BALANCE_GAIN)
            & (color[:, 0] > 0)
        )
        gains = torch.where(is_valid_gain.all(1, keepdim=True), metadata_gains, gains)
    return gains / gains.min(1, keepdim=True).values


def resolve_color_matrix(color: Tensor | None, samples: Tensor) -> Tensor:
    """Return the (N, 3, 3) matrices in `color`, or the identity where one is missing or invalid.

    The arguments are those of `resolve_white_balance`; `samples` gives the dtype and device.
    """
    matrix = torch.eye(3, dtype=samples.dtype, device=samples.device).expand(samples.shape[0], 3, 3)
    if color is None:
        return matrix
    metadata_matrix = color.to(samples)[:, 1:]
    preserves_gray = (metadata_matrix.sum(2, keepdim=True) - 1).abs() < 0.1
    is_valid_entry = (metadata_matrix.abs() <= MAX_COLOR_MATRIX_ENTRY) & preserves_gray
    return torch.where(is_valid_entry.flatten(1).all(1)[:, None, None], metadata_matrix, matrix)
