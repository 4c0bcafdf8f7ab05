"""Tracing of the untrained `adaptive` front-end as the graphs of `GRAPH_NAMES`."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import fields

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from rawdet.export.adaptive.rewrites import quantize_denoiser, replace_slow_operators
from rawdet.export.graph_transforms import simplify_model
from rawdet.export.tracing import OPSET_VERSION
from rawdet.frontends.adaptive.chroma_denoiser import ChromaDenoiser
from rawdet.frontends.adaptive.graphs import TEMPORAL_STATE_SHAPES
from rawdet.frontends.adaptive.model import AdaptiveFrontend, ImageStatistics
from rawdet.frontends.adaptive.statistics import measure_blocks, sample_colors
from rawdet.frontends.conditional import ConditionalBranch
from rawdet.frontends.scaling import upsample_2x
from rawdet.simulation.exposure import simulate_exposure
from rawdet.simulation.scenes import generate_scene_frame

type NamedTensors = dict[str, Tensor]
type TensorFunction = Callable[[NamedTensors], NamedTensors]

_BLOCK_NAMES = ("cell_colors", "block_mean", "block_variance")
_IMAGE_NAMES = (
    "mosaic",
    *_BLOCK_NAMES,
    "local_maps",
    "cell_gain",
    "cell_profile",
    "variance_scale",
    "luma",
    "chroma",
)
_CURVE_TABLE_SIZE = 4096  # the error is under 0.1 of an 8-bit level
_CALIBRATION_STOPS = (-4, -5, -6, -7, -8, -9)


class _AlwaysTakenBranch(ConditionalBranch):
    def run_if_nonzero(
        self, weight: Tensor, then_branch: Callable[[], Tensor], else_branch: Callable[[], Tensor]
    ) -> Tensor:
        return then_branch()


class _ChromaPassthrough(ChromaDenoiser):
    def forward(self, image: Tensor, *_: object) -> Tensor:  # type: ignore[override]
        return image[:, 1:]


class _TracedFrontend(AdaptiveFrontend):
    """Has one method for each graph, a tabulated curve, and no data-dependent branch."""

    def __init__(self, denoise: bool) -> None:
        super().__init__(denoise)
        self.eval().requires_grad_(False)
        self.shortcut = _AlwaysTakenBranch()
        bin_centers = (torch.arange(_CURVE_TABLE_SIZE) + 0.5) / _CURVE_TABLE_SIZE
        self._curve_table = super().curve(bin_centers)

    def curve(self, linear: Tensor) -> Tensor:
        # Clamping after the cast also gives NaN a valid index.
        indices = (linear * _CURVE_TABLE_SIZE).int().clamp(0, _CURVE_TABLE_SIZE - 1)
        return self._curve_table.gather(0, indices.flatten()).view_as(linear)

    def _estimate_from_inputs(
        self,
        inputs: NamedTensors,
        samples: Tensor,
        measure_frame: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]],
    ) -> NamedTensors:
        state = {name: inputs[f"previous_{name}"] for name in TEMPORAL_STATE_SHAPES}
        self.temporal_state = state
        statistics = self.estimate_statistics(
            samples, measure_frame, inputs["color"], inputs["frame_interval"]
        )
        return vars(statistics) | {f"next_{name}": value for name, value in state.items()}

    def compute_highlight_outputs(self, inputs: NamedTensors) -> NamedTensors:
        outputs = {"samples": sample_colors(inputs["mosaic"])}

        def record_highlight(highlight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            outputs["highlight"] = highlight
            return measure_blocks(inputs["mosaic"], highlight)

        self._estimate_from_inputs(inputs, outputs["samples"], record_highlight)
        return outputs

    def compute_block_outputs(self, inputs: NamedTensors) -> NamedTensors:
        blocks = measure_blocks(inputs["mosaic"], inputs["highlight"])
        return dict(zip(_BLOCK_NAMES, blocks, strict=True))

    def compute_statistics_outputs(self, inputs: NamedTensors) -> NamedTensors:
        blocks = (inputs["cell_colors"], inputs["block_mean"], inputs["block_variance"])
        return self._estimate_from_inputs(inputs, inputs["samples"], lambda _: blocks)

    def compute_render_outputs(self, inputs: NamedTensors) -> NamedTensors:
        statistics = ImageStatistics(**{f.name: inputs[f.name] for f in fields(ImageStatistics)})
        images = (inputs["mosaic"], inputs["cell_gain"], inputs["cell_profile"])
        luma, chroma = self.render_cells(*images, statistics, inputs["variance_scale"])
        return {"luma": luma, "chroma": chroma}


class _FunctionModule(nn.Module):
    def __init__(self, frontend: nn.Module, function: TensorFunction) -> None:
        super().__init__()
        self.frontend = frontend
        self.function = function

    def forward(self, inputs: NamedTensors) -> NamedTensors:
        return self.function(inputs)


def _trace_method(method: TensorFunction, inputs: NamedTensors) -> onnx.ModelProto:
    """Trace a bound `method` of `_TracedFrontend`. The graph has only the `inputs` that it uses."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _FunctionModule(method.__self__, method).eval(),  # type: ignore[attr-defined]
            (inputs, {}),
            buffer,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(method(inputs)),
            dynamic_axes={name: {2: f"{name}_height", 3: f"{name}_width"} for name in _IMAGE_NAMES},
            opset_version=OPSET_VERSION,
            dynamo=False,
        )
    model = simplify_model(onnx.load_from_string(buffer.getvalue()))
    return simplify_model(replace_slow_operators(model))


def _build_render_inputs(mosaic: Tensor, statistics: NamedTensors) -> NamedTensors:
    cell_maps = upsample_2x(statistics["local_maps"], mosaic[..., ::2, ::2])
    inputs = {field.name: statistics[field.name].clone() for field in fields(ImageStatistics)}
    return inputs | {
        "mosaic": mosaic,
        "cell_gain": cell_maps[:, :1].clone(),
        "cell_profile": cell_maps[:, 1:].clone(),
        "variance_scale": torch.ones_like(cell_maps[:, :1]),
    }


def _iterate_calibration_inputs(frontend: AdaptiveFrontend) -> Iterator[dict[str, np.ndarray]]:
    """Yield the inputs of "render_noisy" for synthetic scenes at several low exposures."""
    frontend.temporal_state = None
    for seed, stops in enumerate(_CALIBRATION_STOPS):
        rng = np.random.default_rng(seed)
        frame = simulate_exposure(generate_scene_frame(seed), rng, (2.0**stops,) * 3)
        mosaic = torch.from_numpy(frame.linear())[None, None]
        statistics = frontend.compute_statistics(mosaic, torch.from_numpy(frame.color())[None])
        inputs = _build_render_inputs(mosaic, vars(statistics))
        yield {name: tensor.numpy() for name, tensor in inputs.items()}


@torch.no_grad()
def build_adaptive_graphs() -> dict[str, onnx.ModelProto]:
    """Return each graph of `GRAPH_NAMES` by name. "render_clean" has neither denoiser."""
    frontend = _TracedFrontend(denoise=True)
    mosaic = torch.rand(1, 1, 70, 102, generator=torch.Generator().manual_seed(0))
    tensors = {"mosaic": mosaic, "color": torch.zeros(1, 4, 3), "frame_interval": torch.ones(1)}
    for name, shape in TEMPORAL_STATE_SHAPES.items():
        tensors[f"previous_{name}"] = torch.zeros(shape)
    graphs = {}
    for name, method in (
        ("highlight", frontend.compute_highlight_outputs),
        ("blocks", frontend.compute_block_outputs),
        ("statistics", frontend.compute_statistics_outputs),
    ):
        graphs[name] = _trace_method(method, tensors)
        tensors |= {key: value.clone() for key, value in method(tensors).items()}
    inputs = _build_render_inputs(mosaic, tensors)
    clean_frontend = _TracedFrontend(denoise=False)
    clean_frontend.denoiser = _ChromaPassthrough()
    graphs["render_clean"] = _trace_method(clean_frontend.compute_render_outputs, inputs)
    graphs["render_noisy"] = quantize_denoiser(
        _trace_method(frontend.compute_render_outputs, inputs),
        _iterate_calibration_inputs(frontend),
    )
    return graphs
