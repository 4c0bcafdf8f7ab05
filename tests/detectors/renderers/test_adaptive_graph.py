"""The shipped `adaptive` graphs against the PyTorch module.

If a comparison fails after a change to the module, run tools/generate_adaptive_graphs.py.
"""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from rawdet.detectors.base import PreprocessedFrame
from rawdet.detectors.renderers import adaptive_graph
from rawdet.detectors.renderers.adaptive_graph import STATISTICS_INTERVAL, AdaptiveGraphRenderer
from rawdet.detectors.renderers.torch_module import TorchRenderer
from rawdet.frontends import build_untrained_frontend
from rawdet.frontends.adaptive.chroma_denoiser import ChromaDenoiser
from rawdet.frontends.adaptive.graphs import CLEAN_SNR, get_graph_path
from rawdet.frontends.adaptive.learned_denoiser import DENOISER_LAYER_SHAPES
from rawdet.raw.resampling import ResamplePlan
from rawdet.utils.journal import decode_arrays, encode_arrays
from tests.support.helpers import make_frame
from tests.support.video_clips import make_scene_counts

COLOR_METADATA = {
    "white_balance": (2.0, 1.0, 1.6),
    "color_matrix": (1.6, -0.4, -0.2, -0.3, 1.5, -0.2, 0.0, -0.5, 1.5),
}
GRAPH_RENDERER = AdaptiveGraphRenderer()


@pytest.fixture(scope="module")
def module_renderer():
    return TorchRenderer("adaptive")


@pytest.fixture
def without_chroma_denoiser(monkeypatch):
    monkeypatch.setattr(ChromaDenoiser, "forward", lambda self, image, *_: image[:, 1:])


@pytest.fixture
def statistics_calls(monkeypatch):
    calls = []
    compute_statistics = adaptive_graph._compute_statistics
    monkeypatch.setattr(
        adaptive_graph,
        "_compute_statistics",
        lambda *arguments: calls.append(1) or compute_statistics(*arguments),
    )
    return calls


def add_noise(counts, photons_per_count, seed=0):
    photon_counts = np.random.default_rng(seed).poisson(counts * photons_per_count)
    return (photon_counts / photons_per_count).astype(np.float32)


def render_counts(renderer, counts, temporal_state=None, variance_scale=None, **metadata):
    frame = replace(make_input(counts, **metadata), temporal_state=temporal_state)
    return renderer.render_frame(replace(frame, variance_scale=variance_scale)).astype(int)


def make_input(counts, **metadata):
    frame = make_frame(counts, **metadata)
    return PreprocessedFrame(ResamplePlan(frame, frame.window, counts.shape))


def make_shaded_counts(shape):
    counts = make_scene_counts()
    counts = np.tile(counts, np.array(shape) // counts.shape + 1)[: shape[0], : shape[1]]
    return counts * np.where(np.arange(shape[1]) < shape[1] // 2, 1 / 40, 1).astype(np.float32)


@pytest.mark.parametrize("metadata", [{}, COLOR_METADATA])
@pytest.mark.parametrize("shape", [(192, 256), (134, 90), (1026, 22)])
def test_clean_frame_matches_module(module_renderer, without_chroma_denoiser, shape, metadata):
    counts = make_shaded_counts(shape)
    actual = render_counts(GRAPH_RENDERER, counts, **metadata)
    difference = actual - render_counts(module_renderer, counts, **metadata)
    assert np.abs(difference).max() <= 1
    assert np.abs(difference).mean() < 0.05


@pytest.mark.parametrize("shape", [(192, 256), (134, 90)])
def test_noisy_frame_matches_module_within_int8_error(module_renderer, shape):
    counts = add_noise(make_scene_counts()[: shape[0], : shape[1]], 0.05)
    expected = render_counts(module_renderer, counts, **COLOR_METADATA)
    error = render_counts(GRAPH_RENDERER, counts, **COLOR_METADATA) - expected
    undenoised = render_counts(TorchRenderer("adaptive,denoise=False"), counts, **COLOR_METADATA)
    assert np.abs(error).mean() < 1.5
    assert np.abs(error).mean() < 0.2 * np.abs(undenoised - expected).mean()


def test_noisy_graph_without_learned_residuals_matches_module():
    frontend = build_untrained_frontend("adaptive")
    frame = make_frame(add_noise(make_shaded_counts((134, 90)), 0.2), **COLOR_METADATA)
    mosaic = torch.from_numpy(frame.linear())[None, None]
    statistics = frontend.compute_statistics(mosaic, torch.from_numpy(frame.color())[None])
    statistics = replace(statistics, snr=torch.full((1, 1, 1, 1), 10 * CLEAN_SNR))
    cell_gain, cell_profile, variance_scale = 1 + torch.rand(
        3, 1, 1, 67, 45, generator=torch.Generator().manual_seed(0)
    )
    inputs = {
        "mosaic": mosaic,
        "cell_gain": cell_gain,
        "cell_profile": cell_profile,
        "variance_scale": variance_scale,
    }
    arrays = {name: tensor.numpy() for name, tensor in (vars(statistics) | inputs).items()}
    actual = adaptive_graph._load_graph("render_noisy")(arrays)
    expected = frontend.render_cells(mosaic, cell_gain, cell_profile, statistics, variance_scale)
    for name, planes in zip(("luma", "chroma"), expected, strict=True):
        np.testing.assert_allclose(actual[name], planes, atol=0.25)


def test_noisy_graph_has_the_current_denoiser_weights():
    denoiser = build_untrained_frontend("adaptive").learned_denoiser
    graph = onnx.load(get_graph_path("render_noisy")).graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weight_nodes = [
        node
        for node in graph.node
        if node.op_type == "DequantizeLinear" and np.ndim(arrays.get(node.input[0])) == 4
    ]
    for name in DENOISER_LAYER_SHAPES:
        (node,) = (node for node in weight_nodes if f"{name}_weight" in node.input[0])
        weight, scale = (arrays[input_name] for input_name in node.input[:2])
        # Sorting undoes the reordering of the output channels.
        actual = np.sort(weight * scale[:, None, None, None], axis=0)
        expected = np.sort(denoiser.get_buffer(f"{name}_weight").numpy(), axis=0)
        np.testing.assert_allclose(actual, expected, atol=scale.max())


@pytest.mark.parametrize("renderer_name", ["graph", "module"])
def test_variance_scale_denoises_only_the_noisy_cells(module_renderer, renderer_name):
    renderer = GRAPH_RENDERER if renderer_name == "graph" else module_renderer
    clean_counts = make_scene_counts()
    counts = add_noise(clean_counts, 4)
    counts[:, -64:] = add_noise(clean_counts, 0.03)[:, -64:]
    variance_scale = np.ones(np.array(counts.shape) // 2, np.float32)
    variance_scale[:, -32:] = 4 / 0.03
    actual = render_counts(renderer, counts, variance_scale=variance_scale)
    unscaled = render_counts(module_renderer, counts)
    clean_image = render_counts(module_renderer, clean_counts)
    assert np.abs(actual - unscaled)[:, :96].max() <= 1
    uniformly_noisy = render_counts(module_renderer, add_noise(clean_counts, 0.03))
    actual_error, unscaled_error, expected_error = (
        (image - clean_image)[:, -64:].std() for image in (actual, unscaled, uniformly_noisy)
    )
    assert actual_error == pytest.approx(expected_error, rel=0.03)
    assert actual_error < 0.9 * unscaled_error


@pytest.mark.parametrize("shape", [(2, 80), (40, 2), (2, 2), (4, 6)])
def test_narrow_frame_matches_module(module_renderer, without_chroma_denoiser, shape):
    counts = np.tile(np.uint16([[900, 500], [500, 100]]), np.array(shape) // 2)
    actual = render_counts(GRAPH_RENDERER, counts, **COLOR_METADATA)
    expected = render_counts(module_renderer, counts, **COLOR_METADATA)
    np.testing.assert_allclose(actual, expected, atol=1)


def test_large_frame_is_rendered_in_bands_without_seams(monkeypatch):
    counts = add_noise(make_shaded_counts((1100, 48)), 0.1)
    expected = render_counts(GRAPH_RENDERER, counts)
    monkeypatch.setattr(adaptive_graph, "_MAX_UNSPLIT_PIXELS", 0)
    np.testing.assert_allclose(render_counts(GRAPH_RENDERER, counts), expected, atol=1)


def test_sequence_matches_module(module_renderer, without_chroma_denoiser):
    sequence = [
        make_scene_counts(),
        make_scene_counts(has_red_object=True),
        make_scene_counts(gain=0.8),
        make_scene_counts(seed=1, gain=0.2),
    ]
    graph_state = {}
    module_state = {}
    for counts in sequence:
        actual = render_counts(GRAPH_RENDERER, counts, graph_state)
        expected = render_counts(module_renderer, counts, module_state)
        np.testing.assert_allclose(actual, expected, atol=1)


def test_static_sequence_shares_statistics_for_a_bounded_interval(statistics_calls):
    state = {}
    for seed in range(2 * STATISTICS_INTERVAL):
        render_counts(GRAPH_RENDERER, add_noise(make_scene_counts(), 4, seed), state)
    assert len(statistics_calls) == 2


@pytest.mark.parametrize("object_level", [1000, 1500, 4000])
def test_shared_statistics_follow_the_modules_smoothing(
    module_renderer, without_chroma_denoiser, object_level
):
    with_object = make_scene_counts()
    with_object[:24, :72] = object_level
    graph_state = {}
    module_state = {}
    for counts in [make_scene_counts()] * 3 + [with_object] * (STATISTICS_INTERVAL + 2):
        actual = render_counts(GRAPH_RENDERER, counts, graph_state)
        expected = render_counts(module_renderer, counts, module_state)
        assert np.abs(actual - expected)[48:].mean() < 1.5


def shade_corner(counts):
    counts[:64, :96] /= 30
    return counts


@pytest.mark.parametrize(
    ("transform_counts", "metadata", "expected_call_count"),
    [
        pytest.param(lambda counts: add_noise(counts, 4, seed=1), {}, 1, id="same scene"),
        pytest.param(lambda counts: add_noise(counts * 1.05, 4), {}, 2, id="exposure"),
        pytest.param(lambda counts: add_noise(counts, 0.3), {}, 2, id="noise"),
        pytest.param(lambda counts: add_noise(shade_corner(counts), 4), {}, 2, id="shadow"),
        pytest.param(lambda counts: add_noise(make_scene_counts(1), 4), {}, 2, id="cut"),
        pytest.param(lambda counts: add_noise(counts, 4)[:-2], {}, 2, id="shape"),
        pytest.param(lambda counts: add_noise(counts, 4), COLOR_METADATA, 2, id="color metadata"),
    ],
)
def test_statistics_are_recomputed_only_after_a_change(
    statistics_calls, transform_counts, metadata, expected_call_count
):
    counts = make_scene_counts().astype(np.float32)
    state = {}
    render_counts(GRAPH_RENDERER, add_noise(counts, 4), state)
    render_counts(GRAPH_RENDERER, transform_counts(counts), state, **metadata)
    assert len(statistics_calls) == expected_call_count


def test_shared_statistics_follow_a_small_bright_object(module_renderer, without_chroma_denoiser):
    graph_state = {}
    module_state = {}
    for left in (None, 100, 110):
        counts = make_scene_counts(gain=0.1)
        if left:
            counts[80:92, left : left + 12] *= 24
        actual = render_counts(GRAPH_RENDERER, counts, graph_state)
        expected = render_counts(module_renderer, counts, module_state)
        np.testing.assert_allclose(actual, expected, atol=1)


def test_hazy_frame_matches_module(module_renderer, without_chroma_denoiser):
    transmission = np.linspace(0.1, 0.5, 192, dtype=np.float32)[:, None]
    counts = make_scene_counts(gain=3) * transmission + 2000 * (1 - transmission)
    actual = render_counts(GRAPH_RENDERER, counts)
    np.testing.assert_allclose(actual, render_counts(module_renderer, counts), atol=1)


def test_uniform_background_matches_module(module_renderer):
    levels = np.full((192, 256), 900.0)
    levels[60:120, 100:200] = 1200
    counts = add_noise(levels, 1)
    difference = render_counts(GRAPH_RENDERER, counts) - render_counts(module_renderer, counts)
    assert np.abs(difference).mean() < 1.5


def test_sequence_resumes_exactly_from_a_stored_state():
    state = {}
    stored_state = {}
    for seed in range(STATISTICS_INTERVAL + 2):
        counts = add_noise(make_scene_counts(), 4, seed)
        actual = render_counts(GRAPH_RENDERER, counts, stored_state)
        assert np.array_equal(actual, render_counts(GRAPH_RENDERER, counts, state))
        text = encode_arrays(GRAPH_RENDERER.export_temporal_state(stored_state))
        stored_state = GRAPH_RENDERER.import_temporal_state(decode_arrays(text))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("bad_frame_index", [0, 1])
def test_non_finite_frame_does_not_affect_later_frames(value, bad_frame_index):
    sequence = [make_scene_counts(has_red_object=flag) for flag in (False, True)]

    def render_last_frame():
        state = {}
        return [render_counts(GRAPH_RENDERER, counts, state) for counts in sequence][-1]

    expected = render_last_frame()
    bad_counts = sequence[0].astype(np.float32)
    bad_counts[:20] = value
    sequence.insert(bad_frame_index, bad_counts)
    np.testing.assert_allclose(render_last_frame(), expected, atol=1)
