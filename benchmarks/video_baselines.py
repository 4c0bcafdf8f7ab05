"""Conventional pipelines for dark video: a tone-mapped ISP, and FFmpeg's hqdn3d denoiser."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Iterable

import cv2
import numpy as np

from rawdet import RawFrame

_GAIN_MAP_SIZE = (48, 36)
_LOCAL_GAIN_STRENGTH = 0.4
_HIGHLIGHT_PERCENTILE = 99.5
_LOG_KNEE = 16


def run_tone_mapped_isp(frame: RawFrame, shape: tuple[int, int]) -> np.ndarray:
    """Render (H, W, 3) uint8 RGB of `shape`, with a bilateral local gain and a log curve.

    Values below black are kept through demosaicing and resizing, which average them. The color
    matrix is omitted, since it amplifies noise. At −9 EV, hqdn3d scores much higher behind this
    than behind `rgb_tone_mapped`.
    """
    rgb = cv2.cvtColor(frame.mosaic, cv2.COLOR_BayerRGGB2RGB).astype(np.float32)
    rgb = cv2.resize(rgb, shape[::-1], interpolation=cv2.INTER_AREA) - np.float32(frame.black[0])
    rgb = cv2.transform(rgb, np.diag(frame.white_balance or (1.0,) * 3))
    luma = cv2.resize(rgb, _GAIN_MAP_SIZE, interpolation=cv2.INTER_AREA).mean(2)
    log_luma = np.log(luma.clip(min=luma.mean() / 64))
    gain = np.exp(-_LOCAL_GAIN_STRENGTH * cv2.bilateralFilter(log_luma, 13, 1.0, 4))
    gain *= _LOG_KNEE / np.percentile(gain * luma, _HIGHLIGHT_PERCENTILE) / 1.5
    rgb *= cv2.merge([cv2.resize(gain, shape[::-1])] * 3)
    return cv2.convertScaleAbs(np.log1p(rgb.clip(min=0)), None, 255 / np.log1p(_LOG_KNEE))


def run_hqdn3d(
    images: Iterable[np.ndarray], shape: tuple[int, int], strengths: str, indices: list[int]
) -> np.ndarray:
    """Denoise a video with the `ffmpeg` on the PATH, and return some of its frames.

    Args:
        images: the frames, as (H, W, 3) uint8 RGB of `shape`.
        shape: their height and width.
        strengths: hqdn3d's spatial luma and chroma strengths, then its temporal ones.
        indices: the frames to return, in ascending order.
    """
    selection = "+".join(f"eq(n,{index})" for index in indices)
    raw_options = ["-f", "rawvideo", "-pix_fmt", "rgb24"]
    command = ["ffmpeg", "-v", "error", *raw_options, "-s", f"{shape[1]}x{shape[0]}", "-i", "-"]
    command += ["-vf", f"format=yuv444p,hqdn3d={strengths},select='{selection}'"]
    command += ["-fps_mode", "passthrough", *raw_options, "-"]
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output) as process:
            assert process.stdin
            for image in images:
                process.stdin.write(image.tobytes())
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return np.fromfile(output, np.uint8).reshape(len(indices), *shape, 3)
