"""Tests of the `adaptive` front-end's invariances, colors and checkpoint loading."""

import cv2
import numpy as np
import pytest
import torch

from rawdet import build_frontend, read_raw
from rawdet.commands.render import render_frame
from rawdet.raw.isp import run_isp
from rawdet.simulation.camera import SimulatedCamera
from rawdet.simulation.scenes import draw_scene
from tests.support.adaptive import remove_tone_network
from tests.support.helpers import RELEASE_0_2_DIRECTORY, make_mosaic


def make_scene_mosaic(seed):
    """Return a noise-free (1, 1, H, W) linear mosaic that is not white-balanced."""
    image = cv2.GaussianBlur(draw_scene(np.random.default_rng(seed))[0], (0, 0), 0.7)
    return torch.from_numpy(make_mosaic((image / 255) ** 2.2 * (0.5, 1, 0.6))).float()[None, None]


@pytest.fixture(scope="module")
def mosaic():
    return make_scene_mosaic(0)


@pytest.fixture
def adaptive():
    return build_frontend("adaptive")


def test_adaptive_is_invariant_to_exposure(adaptive, mosaic):
    assert (adaptive(mosaic) - adaptive(mosaic / 64)).abs().max() < 0.01


def test_adaptive_is_invariant_to_bit_depth(adaptive, mosaic):
    from_12_bits, from_16_bits = (
        adaptive((mosaic * white).round() / white) for white in (4095, 65535)
    )
    assert (from_12_bits - from_16_bits).abs().max() < 2.55


def test_adaptive_processes_batch_elements_independently(adaptive, mosaic):
    batch_output = adaptive(torch.cat([mosaic, make_scene_mosaic(1) / 100]))
    torch.testing.assert_close(batch_output[:1], adaptive(mosaic), atol=0.01, rtol=0)


def test_adaptive_has_a_nonzero_gradient_for_every_parameter(adaptive, mosaic):
    night_mosaic = mosaic / 100
    night_mosaic[..., :10, :] = 1
    # At full strength, tone mapping reduces the range so much that `log_range` has no effect.
    adaptive.tone.strength.data.fill_(0.1)
    batch = torch.cat([mosaic, night_mosaic]) + 0.001 * torch.randn(2, *mosaic.shape[1:])
    color = torch.tensor([[2, 1, 1.6], [1.5, -0.5, 0], [0, 1, 0], [0, -0.5, 1.5]]).expand(2, 4, 3)
    adaptive(batch, color).square().mean().backward()
    for name, parameter in adaptive.named_parameters():
        assert parameter.grad.abs().max() > 0, name


@pytest.mark.parametrize("value", [0.0, -1.0, np.nan, np.inf])
def test_adaptive_ignores_invalid_color_metadata(adaptive, mosaic, value):
    assert torch.equal(adaptive(mosaic, torch.full((1, 4, 3), value)), adaptive(mosaic))


def test_adaptive_handles_degenerate_frames(adaptive, mosaic):
    color = torch.tensor([[[2.2, 1, 1.6], [1, 0, 0], [0, 1, 0], [0, 0, 1]]])
    assert adaptive(torch.zeros(1, 1, 64, 64), color).max() == 0
    assert adaptive(torch.ones(1, 1, 64, 64), color).min() > 250
    assert adaptive(0.001 * torch.randn(1, 1, 128, 128), color).mean() < 55
    dark_mosaic = mosaic / 100
    with_hot_pixels = dark_mosaic.clone()
    with_hot_pixels[..., 5::41, 7::53] = 1
    assert (adaptive(with_hot_pixels, color) - adaptive(dark_mosaic, color)).abs().mean() < 2.55


def test_adaptive_has_less_chroma_noise_than_libraw(adaptive, tmp_path):
    image = draw_scene(np.random.default_rng(0))[0]
    frames = []
    for ev in (0, -7):
        path = tmp_path / f"{ev}.dng"
        SimulatedCamera().write_raw_file(image, path, ev, np.random.default_rng(0))
        frames.append(read_raw(path))

    def measure_chroma_noise(frontend):
        bright, dark = (render_frame(frame, frontend).astype(float) for frame in frames)
        return np.diff(bright - dark, axis=2).std()

    assert measure_chroma_noise(adaptive) < 0.5 * measure_chroma_noise(None)


@pytest.mark.slow
def test_adaptive_matches_libraw_chromaticity_on_real_files(adaptive, real_file):
    def compute_chromaticity(image):
        thumbnail = cv2.resize(image, (64, 64), interpolation=cv2.INTER_AREA) + 8.0
        return thumbnail / thumbnail.sum(2, keepdims=True)

    frame = read_raw(real_file)
    actual = compute_chromaticity(render_frame(frame, adaptive))
    expected = compute_chromaticity(run_isp(frame))
    assert np.abs(actual - expected).mean() < 0.02


def test_load_state_dict_disables_stages_that_format_1_lacks(adaptive):
    current_state = {key: value.clone() for key, value in adaptive.state_dict().items()}
    model_state = torch.load(RELEASE_0_2_DIRECTORY / "adaptive/model_final.pth")["model"]
    format_1_state = {
        key.removeprefix("frontend."): value
        for key, value in model_state.items()
        if key.startswith("frontend.")
    }
    adaptive.load_state_dict(format_1_state)
    assert adaptive.tone.strength == adaptive.learned_denoiser.amount == 0
    adaptive.load_state_dict(current_state)
    assert adaptive.tone.strength == adaptive.learned_denoiser.amount == 1


def test_load_state_dict_keeps_an_explicit_denoise_option(adaptive):
    without_denoiser = build_frontend("adaptive", denoise=False)
    without_denoiser.load_state_dict(adaptive.state_dict())
    assert without_denoiser.learned_denoiser.amount == 0


def test_load_state_dict_selects_the_tone_mapper_and_keeps_the_parameter_objects(adaptive, mosaic):
    parameters = list(adaptive.named_parameters())
    current_state = {key: value.clone() for key, value in adaptive.state_dict().items()}
    expected = adaptive(mosaic)
    for state in (remove_tone_network(current_state), current_state):
        adaptive.load_state_dict(state)
        assert list(adaptive.state_dict()) == list(state)
        for (name, parameter), item in zip(parameters, adaptive.named_parameters(), strict=True):
            assert name == item[0] and parameter is item[1]
        assert torch.equal(adaptive(mosaic), expected) == (state is current_state)
