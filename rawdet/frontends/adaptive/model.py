"""The `adaptive` front-end: a Yeo-Johnson curve, independent of exposure, bit depth and camera."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from rawdet.frontends.adaptive.chroma_denoiser import ChromaDenoiser
from rawdet.frontends.adaptive.graphs import CLEAN_SNR, GAIN_CELL_SIZE, MIN_MOSAIC_SIZE
from rawdet.frontends.adaptive.learned_denoiser import RELEASE_0_4_WEIGHTS_PATH, LearnedDenoiser
from rawdet.frontends.adaptive.luma_denoiser import LumaDenoiser
from rawdet.frontends.adaptive.morphological_tone_mapper import MorphologicalToneMapper
from rawdet.frontends.adaptive.statistics import (
    MAX_RELATIVE_LEVEL,
    SAMPLE_GRID_SIZE,
    FrameMeasurements,
    compute_highlight_level,
    compute_min_variance,
    estimate_noise_fraction,
    estimate_noise_parameters,
    measure_blocks,
    resolve_color_matrix,
    resolve_white_balance,
    sample_colors,
    sample_uniform_grid,
    suppress_hot_cells,
)
from rawdet.frontends.adaptive.temporal_smoothing import TemporalSmoother
from rawdet.frontends.adaptive.tone_mapping import (
    LearnedToneMapper,
    ToneMap,
    compress_highlights,
    compute_shadow_weight,
)
from rawdet.frontends.base import OUTPUT_WHITE, Frontend
from rawdet.frontends.conditional import ConditionalBranch
from rawdet.frontends.curves import box_cox
from rawdet.frontends.demosaic import (
    GRADIENT_CORRECTED_KERNELS,
    build_cell_kernels,
    filter_cells,
    pack_bayer_planes,
)
from rawdet.frontends.registry import register_frontend
from rawdet.frontends.scaling import downsample_2x, upsample_2x
from rawdet.utils.errors import RawError

# The learned denoiser's blend weight falls from 1 at this mid-tone SNR to 0 at `CLEAN_SNR`.
_NOISY_SNR = 14.0
# As fractions of the frame's highlight level: the lower limits of that level after the local
# corrections, and of its moving average in a sequence.
_MIN_CORRECTED_HIGHLIGHT = 0.1
_MIN_SMOOTHED_HIGHLIGHT = 0.9
_BLACK_ERROR_STDS = 3.0  # the largest expected black-level error, in units of the read noise
# The opponent color space: luma, red minus blue, and green minus magenta.
_OPPONENT_FROM_RGB = ((0.25, 0.5, 0.25), (0.35, 0.0, -0.35), (-0.25, 0.5, -0.25))


@dataclass(frozen=True)
class ImageStatistics:
    """The statistics of N full frames that `AdaptiveFrontend` needs to render any region of them.

    At level x, on a scale where white is 1 and before the local gain is applied, the noise variance
    is `shot_noise_gain * x + read_noise_variance`.

    Attributes:
        gains: (N, 3) RGB gains for white balance and exposure.
        clip_level: (N, 1, 1, 1), the sensor's saturation level after `gains` and `offsets`.
        offsets: (N, 3), the RGB levels to subtract after `gains`.
        local_maps: (N, 2, H/4, W/4): the local gain, which is applied last, and the local factor
            of `offsets`.
        peak: (N, 1, 1, 1), the level that the highlight roll-off maps to white.
        shadow_chroma: (N, 2, 1, 1), the chroma to add to deep shadows, per unit of luma.
        shot_noise_gain: (N, 1, 1, 1), the slope of the noise variance.
        read_noise_variance: (N, 1, 1, 1), the noise variance at black.
        relative_noise: (N, 1, 1, 1), 1 / SNR² in the mid-tones.
        snr: (N, 1, 1, 1), the mid-tone SNR with texture excluded. It sets the weight of the
            learned denoiser's residuals.
        color_matrix: (N, 3, 3), from white-balanced camera RGB to output RGB.
        has_color: (N, 1, 1, 1), 0 for a monochrome sensor and 1 otherwise.
    """

    gains: Tensor
    clip_level: Tensor
    offsets: Tensor
    local_maps: Tensor
    peak: Tensor
    shadow_chroma: Tensor
    shot_noise_gain: Tensor
    read_noise_variance: Tensor
    relative_noise: Tensor
    snr: Tensor
    color_matrix: Tensor
    has_color: Tensor


def _make_log_parameter(value: float) -> nn.Parameter:
    return nn.Parameter(torch.tensor(math.log(value)))


@register_frontend("adaptive")
class AdaptiveFrontend(Frontend):
    """A differentiable ISP that adapts to the statistics of each image.

    Its stages are white balance and exposure, demosaicing, denoising, color correction and a tone
    curve.

    Args:
        denoise: run the learned denoiser on noisy frames. If None, the denoiser is enabled unless
            a loaded checkpoint has it disabled.
        denoise_luma: denoise luma by diffusion instead. This benefits only a small detector that
            is trained with it. A detector pretrained on a large dataset loses more accuracy to
            the blur than to the noise.

    Raises:
        RawError: if an option is not a bool.
    """

    works_untrained = True
    keeps_grey: Tensor
    kernels: Tensor
    opponent_from_rgb: Tensor
    rgb_from_opponent: Tensor

    def __init__(self, denoise: bool | None = None, denoise_luma: bool = False) -> None:
        super().__init__()
        for name, value in (("denoise", denoise or False), ("denoise_luma", denoise_luma)):
            if value not in (True, False):
                raise RawError(f"front-end option {name} must be True or False, got {value!r}")
        self.denoise = False if denoise_luma else denoise
        # If 1, the output of a monochrome sensor stays gray at any noise level.
        self.register_buffer("keeps_grey", torch.tensor(1.0))
        self.denoiser = ChromaDenoiser()
        self.luma_denoiser = LumaDenoiser() if denoise_luma else None
        self.learned_denoiser = LearnedDenoiser(self.denoise in (None, True))
        self.shortcut = ConditionalBranch()
        # Last, since stored optimizer states fix the parameter order.
        self.tone: LearnedToneMapper | MorphologicalToneMapper = LearnedToneMapper()
        self.register_load_state_dict_pre_hook(_migrate_state_dict)
        self.lmbda = nn.Parameter(torch.tensor(0.35))
        self.log_knee = _make_log_parameter(16.0)  # the Box-Cox argument at white
        self.log_headroom = _make_log_parameter(1.0)  # the ratio of white to the highlight level
        self.log_range = _make_log_parameter(20.0)  # the maximum ratio of white to the mid-tones
        self.log_color_fade = _make_log_parameter(500.0)  # the SNR² that halves color correction
        self.contrast = nn.Parameter(torch.tensor(0.4))
        self.log_gains = nn.Parameter(torch.zeros(3))
        self.matrix_offset = nn.Parameter(torch.zeros(3, 3))
        opponent_from_rgb = torch.tensor(_OPPONENT_FROM_RGB)
        site_kernels = torch.einsum(
            "oc,cskl->oskl", opponent_from_rgb, build_cell_kernels(GRADIENT_CORRECTED_KERNELS)
        )
        # Luma at the four sites of a cell, then the cell's mean luma and two chroma values.
        kernels = torch.cat([site_kernels[0], site_kernels.mean(1)])
        self.register_buffer("kernels", kernels, persistent=False)
        self.register_buffer("opponent_from_rgb", opponent_from_rgb, persistent=False)
        self.register_buffer("rgb_from_opponent", opponent_from_rgb.inverse(), persistent=False)

    def load_release_0_4_weights(self) -> None:
        """Switch to the tone mapper and the denoiser that release 0.4.0 bundled."""
        state_dict = {
            key: tensor for key, tensor in self.state_dict().items() if "tone.network." not in key
        }
        self.load_state_dict(state_dict | _load_release_0_4_denoiser())

    def curve(self, linear: Tensor) -> Tensor:
        """Map `linear` values of any shape, with the estimated white at 1, to the 0–255 scale."""
        knee = self.log_knee.exp()
        compressed = box_cox(linear.clamp(0, 1) * knee, self.lmbda)
        white = box_cox(knee, self.lmbda)
        # With t = compressed / white, blend from t toward the smoothstep 3t² − 2t³, in Horner form.
        contrast = self.contrast.clamp(-1, 1) * OUTPUT_WHITE
        inner_term = torch.addcmul(3 * contrast / white**2, compressed, -2 * contrast / white**3)
        return compressed * torch.addcmul((OUTPUT_WHITE - contrast) / white, compressed, inner_term)

    def process_mosaic(self, mosaic: Tensor, color: Tensor | None) -> Tensor:
        height, width = mosaic.shape[-2:]
        variance_scale = self.variance_scale
        if torch.jit.is_tracing() or min(height, width) < MIN_MOSAIC_SIZE:
            # An edge of one Bayer cell is repeated, which preserves the Bayer phase.
            repeats = [(MIN_MOSAIC_SIZE - 1 + length) // length for length in (height, width)]
            mosaic = mosaic.repeat(1, 1, *repeats)
            if variance_scale is not None:
                variance_scale = variance_scale.repeat(1, 1, *repeats)
        statistics = self.compute_statistics(mosaic, color)
        image = self.render_region(mosaic, statistics, variance_scale=variance_scale)
        return image[..., :height, :width]

    def make_tile_renderer(
        self, mosaic: Tensor, color: Tensor | None
    ) -> Callable[[slice, slice], Tensor]:
        if min(mosaic.shape[-2:]) < MIN_MOSAIC_SIZE:
            image = self(mosaic, color)
            return lambda rows, columns: image[..., rows, columns]
        statistics = self.compute_statistics(mosaic, color)

        def render_tile(rows: slice, columns: slice) -> Tensor:
            variance_scale = self.variance_scale
            if variance_scale is not None:
                cell_rows = slice(rows.start // 2, rows.stop // 2)
                cell_columns = slice(columns.start // 2, columns.stop // 2)
                variance_scale = variance_scale[..., cell_rows, cell_columns]
            return self.render_region(
                mosaic[..., rows, columns], statistics, rows.start, columns.start, variance_scale
            )

        return render_tile

    def compute_statistics(self, mosaic: Tensor, color: Tensor | None) -> ImageStatistics:
        """Estimate the exposure, white balance and noise, and update `temporal_state` if it is set.

        Args:
            mosaic: (N, 1, H, W) full frames of even size, with black at 0 and white at 1.
            color: (N, 4, 3), from `RawFrame.color`.
        """
        return self.estimate_statistics(
            sample_colors(mosaic), partial(measure_blocks, mosaic), color
        )

    def estimate_statistics(
        self,
        samples: Tensor,
        measure_frame: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]],
        color: Tensor | None,
        frame_interval: Tensor | int = 1,
    ) -> ImageStatistics:
        """Implement `compute_statistics` without direct access to the mosaic.

        Args:
            samples: the result of `sample_colors`.
            measure_frame: maps the highlight level to the result of `measure_blocks`.
            color: (N, 4, 3), from `RawFrame.color`.
            frame_interval: the number of frames since the one that last updated `temporal_state`.
        """
        smoother = TemporalSmoother(self.temporal_state, samples, frame_interval)
        # Before white balance the level cannot exceed saturation, so clipped areas render as white.
        highlight = compute_highlight_level(samples.max(1).values).clamp(min=1e-9)
        has_roll_off = isinstance(self.tone, LearnedToneMapper)
        min_fraction = _MIN_SMOOTHED_HIGHLIGHT if has_roll_off else 0.0
        highlight = smoother.smooth_level("highlight", highlight, min_fraction)
        cell_colors, block_mean, block_variance = measure_frame(highlight)
        cell_colors = cell_colors / highlight.detach()[..., None, None]
        if has_roll_off:
            cell_colors = suppress_hot_cells(cell_colors)
        shot_gain, read_variance = estimate_noise_parameters(block_mean, block_variance)
        min_variance = compute_min_variance(block_mean, block_variance)
        matrix = resolve_color_matrix(color, samples)
        has_color = ((matrix[:, 0] - matrix[:, 2]).abs().sum(1, keepdim=True) > 0).to(matrix)
        measurements = FrameMeasurements(
            cell_colors, block_mean, block_variance, shot_gain, read_variance, min_variance
        )
        tone_map = self.tone(measurements, highlight, has_color, smoother)
        local_maps = torch.cat([tone_map.gain, tone_map.offset_profile], 1)
        sampled_gain, sampled_profile = (
            sample_uniform_grid(local_maps, SAMPLE_GRID_SIZE).flatten(2).split(1, 1)
        )
        samples = samples / highlight[..., None] - tone_map.offset[..., None] * sampled_profile
        shadow_shift = tone_map.shadow_balance[..., None] - 1
        samples = samples * sampled_gain * (1 + shadow_shift * compute_shadow_weight(sampled_gain))
        samples = samples.clamp(0, 1)
        gains = smoother.smooth_value("gains", resolve_white_balance(color, samples))
        max_gain = sampled_gain.amax(2)
        mean_gain = sampled_gain.log().mean(2).exp()
        # The fit cannot resolve a read noise far below the highlights' shot noise, so the variance
        # of the shadows sets an upper bound.
        read_variance = torch.minimum(
            read_variance, 2 * min_variance + read_variance / max_gain.square()
        )

        # Haze has shot noise too.
        read_variance = read_variance + shot_gain * tone_map.offset[:, 1:2].relu()

        brightness = samples.max(1).values
        mid_tone = (brightness + 1e-6).sqrt().mean(1, keepdim=True).square()
        white = self.log_headroom.exp()
        if has_roll_off:  # the corrections may have lowered the highlights
            white = white * compute_highlight_level(brightness).clamp(min=_MIN_CORRECTED_HIGHLIGHT)
        white = torch.minimum(white, mid_tone * self.log_range.exp())
        # This bound limits the amplification of a frame that contains only noise.
        white = torch.maximum(white, 4 * read_variance.sqrt())
        white = smoother.smooth_value("white", white)
        relative_noise = (
            (shot_gain * mid_tone + read_variance * mean_gain) * mean_gain / mid_tone.square()
        )
        noise_fraction = estimate_noise_fraction(
            block_mean, block_variance, shot_gain, read_variance
        )
        snr = (relative_noise * noise_fraction + 1e-12).rsqrt()

        # A color matrix amplifies noise, so it is blended toward the identity as the noise grows.
        matrix_weight = 1 / (1 + relative_noise * self.log_color_fade.exp())
        matrix_weight = torch.maximum(matrix_weight, self.keeps_grey * (1 - has_color))
        identity = torch.eye(3, dtype=matrix.dtype, device=matrix.device)
        matrix = identity + matrix_weight[..., None] * (matrix - identity) + self.matrix_offset
        gains = gains * self.log_gains.exp() / white
        clip_level, peak = _estimate_highlight_range(cell_colors, tone_map, gains)
        peak = torch.maximum(peak, smoother.smooth_value("peak", peak))
        shadow_color = tone_map.shadow_balance.reciprocal() @ self.opponent_from_rgb.T
        shot_gain = shot_gain / white
        read_variance = read_variance / white.square()
        return ImageStatistics(
            gains=gains / highlight,
            clip_level=clip_level[..., None, None],
            offsets=gains * tone_map.offset,
            local_maps=local_maps,
            peak=peak[..., None, None],
            shadow_chroma=(-shadow_color[:, 1:] / shadow_color[:, :1])[..., None, None],
            shot_noise_gain=shot_gain[..., None, None],
            read_noise_variance=read_variance[..., None, None],
            relative_noise=relative_noise[..., None, None],
            snr=snr[..., None, None],
            color_matrix=matrix,
            has_color=has_color[..., None, None],
        )

    def render_region(
        self,
        mosaic: Tensor,
        statistics: ImageStatistics,
        top: int = 0,
        left: int = 0,
        variance_scale: Tensor | None = None,
    ) -> Tensor:
        """Render a region of the frames that `statistics` was computed from.

        Args:
            mosaic: (N, 1, H, W), the region, of even height and width.
            statistics: the result of `compute_statistics` for the full frames.
            top: the region's first row in the full frame, a multiple of 4.
            left: the region's first column in the full frame, a multiple of 4.
            variance_scale: broadcastable to (N, 1, H/2, W/2), the noise variance of each cell of
                the region as a multiple of the variance in `statistics`.

        Returns:
            (N, 3, H, W) RGB in [0, 255].
        """
        height, width = mosaic.shape[-2:]
        rows, columns = (
            slice(start // GAIN_CELL_SIZE, (start + length) // GAIN_CELL_SIZE + 1)
            for start, length in ((top, height), (left, width))
        )
        cell_maps = upsample_2x(statistics.local_maps[..., rows, columns], mosaic[..., ::2, ::2])
        cell_gain, cell_profile = cell_maps.split(1, 1)
        luma, chroma = self.render_cells(
            mosaic, cell_gain, cell_profile, statistics, variance_scale
        )
        luma = F.pixel_shuffle(luma, 2)
        return (upsample_2x(chroma, luma) + luma).clamp(0, OUTPUT_WHITE)

    def render_cells(
        self,
        mosaic: Tensor,
        cell_gain: Tensor,
        cell_profile: Tensor,
        statistics: ImageStatistics,
        variance_scale: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Implement `render_region` at the resolution of Bayer cells.

        Args:
            mosaic: as for `render_region`.
            cell_gain: (N, 1, H/2, W/2), the region's part of the local gain, upsampled.
            cell_profile: the same for the local factor of the offsets. One row stands for all.
            statistics: as for `render_region`.
            variance_scale: as for `render_region`.

        Returns:
            On the 0–255 scale, the (N, 4, H/2, W/2) luma of each cell's four pixels, and the
            (N, 3, H/2, W/2) R, G and B of the cell minus its luma.
        """
        balanced = self._apply_gains(mosaic, cell_gain, cell_profile, statistics)

        # As in JPEG, only luma has full resolution, so most operations process a quarter of the
        # pixels.
        filtered = filter_cells(balanced, self.kernels)
        luma = filtered[:, :4]
        opponent = filtered[:, 4:]
        cell_luma = opponent[:, :1]
        shot_gain = statistics.shot_noise_gain * cell_gain
        read_variance = statistics.read_noise_variance * cell_gain * cell_gain
        relative_noise = statistics.relative_noise
        snr = statistics.snr
        if variance_scale is not None:
            shot_gain = shot_gain * variance_scale
            read_variance = read_variance * variance_scale
            snr = snr / variance_scale.sqrt()
        blend_weight = ((CLEAN_SNR - snr) / (CLEAN_SNR - _NOISY_SNR)).clamp(0, 1)
        blend_weight = blend_weight * self.learned_denoiser.amount
        if self.luma_denoiser is not None:
            luma = F.pixel_shuffle(luma, 2)
            if variance_scale is not None:
                relative_noise = relative_noise * upsample_2x(variance_scale, luma)
            luma = self.luma_denoiser(
                luma,
                upsample_2x(shot_gain, luma),
                upsample_2x(read_variance, luma),
                relative_noise,
            )
            cell_luma = downsample_2x(luma)
            luma = pack_bayer_planes(luma)
        chroma = self.denoiser(opponent, shot_gain, read_variance)
        if isinstance(self.tone, LearnedToneMapper):
            chroma = _correct_shadow_chroma(chroma, cell_luma, cell_gain, statistics)
        opponent = torch.cat([cell_luma, chroma], 1)

        rgb = statistics.color_matrix @ self.rgb_from_opponent @ opponent.flatten(2)
        tone_mapped = self.curve(torch.cat([rgb.view_as(opponent), cell_luma], 1))
        chroma = tone_mapped[:, :3] - tone_mapped[:, 3:]
        luma = self.curve(luma)
        if not self.learned_denoiser.is_enabled:
            return luma, chroma
        planes = torch.cat([luma, chroma], 1)

        def denoise_planes() -> Tensor:
            blurred_luma = upsample_2x(downsample_2x(cell_luma), cell_luma).clamp(min=0)
            noise_std = (shot_gain * blurred_luma + read_variance + 1e-12).sqrt()
            residuals = self.learned_denoiser(
                balanced, luma / OUTPUT_WHITE, tone_mapped[:, :3] / OUTPUT_WHITE, noise_std
            )
            has_color = statistics.has_color
            plane_weights = torch.cat([torch.ones_like(has_color)] * 4 + [has_color] * 3, 1)
            return planes + residuals * (OUTPUT_WHITE * plane_weights * blend_weight)

        denoised = self.shortcut.run_if_nonzero(blend_weight, denoise_planes, lambda: planes)
        return denoised[:, :4], denoised[:, 4:]

    def _apply_gains(
        self, mosaic: Tensor, cell_gain: Tensor, cell_profile: Tensor, statistics: ImageStatistics
    ) -> Tensor:
        """Return the linear mosaic with white at 1, for the arguments of `render_cells`."""
        batch_size, _, _, width = mosaic.shape

        def multiply_by_color(image: Tensor, rgb_factors: Tensor) -> Tensor:
            # The factors of a cell's two rows: R G, then G B.
            site_factors = torch.stack([rgb_factors[:, :2], rgb_factors[:, 1:]], 1)
            row_factors = site_factors[:, None].repeat(1, 1, 1, width // 2)
            return image.reshape(batch_size, -1, 2, width) * row_factors

        balanced = multiply_by_color(mosaic, statistics.gains)
        pixel_gain = F.interpolate(cell_gain, scale_factor=2.0)
        if isinstance(self.tone, MorphologicalToneMapper):
            return (balanced.view_as(mosaic) * pixel_gain).clamp(-MAX_RELATIVE_LEVEL, 1)
        offsets = multiply_by_color(
            F.interpolate(cell_profile, scale_factor=2.0), statistics.offsets
        )
        # Clipping all colors at one level keeps saturated areas neutral.
        balanced = torch.minimum(balanced - offsets, statistics.clip_level)
        return compress_highlights(balanced.view_as(mosaic) * pixel_gain, statistics.peak)


def _correct_shadow_chroma(
    chroma: Tensor, luma: Tensor, gain: Tensor, statistics: ImageStatistics
) -> Tensor:
    """Remove the color casts of brightened shadows.

    Args:
        chroma: (N, 2, H/2, W/2), red minus blue and green minus magenta.
        luma: (N, 1, H/2, W/2), linear.
        gain: (N, 1, H/2, W/2), the local gain that `chroma` and `luma` include.
        statistics: the frames' statistics.
    """
    chroma = torch.addcmul(chroma, luma * compute_shadow_weight(gain), statistics.shadow_chroma)
    red_blue, green_magenta = chroma.split(1, 1)
    # White balance turns a black level that is too low into magenta. As much magenta as an error
    # of the size of the noise explains is removed, which leaves reds and blues unchanged.
    max_error = _BLACK_ERROR_STDS * (statistics.read_noise_variance + 1e-20).sqrt()
    magenta = -green_magenta - red_blue.abs() * (0.25 / 0.35)  # half of min(R, B) − G
    correction = torch.minimum(magenta, (gain - 1) * max_error).relu()
    red_blue = red_blue - red_blue.clamp(-correction, correction)
    return torch.cat([red_blue, green_magenta + correction], 1)


def _estimate_highlight_range(
    cell_colors: Tensor, tone_map: ToneMap, gains: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (N, 1) `clip_level` and `peak` of `ImageStatistics`.

    Args:
        cell_colors: as in `FrameMeasurements`.
        tone_map: the frames' corrections.
        gains: (N, 3) RGB gains from the scale of `cell_colors` to the scale where white is 1.
    """
    red, green, blue = cell_colors.split(1, 1)
    brightness = torch.maximum(torch.maximum(red, green), blue)
    exposure = gains.amin(1, keepdim=True)
    # Many files state a white level above the true one, so the brightest cell is taken instead.
    saturation = brightness.flatten(1).amax(1, keepdim=True).clamp(min=1)
    clip_level = ((saturation - tone_map.offset) * gains).amin(1, keepdim=True)
    offset = tone_map.offset[:, 1:2, None, None] * tone_map.offset_profile
    peak = ((brightness - offset) * tone_map.gain).flatten(1).amax(1, keepdim=True) * exposure
    return clip_level, peak.clamp(1, MAX_RELATIVE_LEVEL)


def _load_release_0_4_denoiser(prefix: str = "") -> dict[str, Tensor]:
    weights = load_file(RELEASE_0_4_WEIGHTS_PATH)
    return {f"{prefix}learned_denoiser.{name}": tensor.float() for name, tensor in weights.items()}


def _migrate_state_dict(
    module: AdaptiveFrontend, state_dict: dict[str, Tensor], prefix: str, *_: object
) -> None:
    """Give `module` the stages that `state_dict` has, and apply an explicit `denoise`."""
    if f"{prefix}lmbda" not in state_dict:
        return
    # An optimizer may already hold `strength`, so the new tone mapper takes over that object.
    strength = module.tone.strength
    if not any(key.startswith(f"{prefix}tone.network.") for key in state_dict):
        module.tone = MorphologicalToneMapper(strength).train(module.training)
    elif isinstance(module.tone, MorphologicalToneMapper):
        module.tone = LearnedToneMapper().to(strength).train(module.training)
        module.tone.strength = strength
    if f"{prefix}tone.strength" not in state_dict:  # format 1
        state_dict |= _load_release_0_4_denoiser(prefix)
        for key in ("tone.strength", "learned_denoiser.amount", "keeps_grey"):
            state_dict[prefix + key] = torch.zeros(())
    if module.denoise is not None:
        state_dict[f"{prefix}learned_denoiser.amount"] = torch.tensor(float(module.denoise))
