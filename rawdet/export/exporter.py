"""`OnnxExporter`, which traces, quantizes and validates a detector as an ONNX model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from rawdet.detectors.base import PreprocessedFrame
from rawdet.detectors.inputs import DetectorInput, open_input_frame
from rawdet.detectors.onnx import runtimes
from rawdet.detectors.onnx.detector import plan_fixed_shape_resampling
from rawdet.detectors.onnx.metadata import (
    METADATA_KEY,
    ONNX_FORMAT_VERSION,
    OnnxMetadata,
    convert_to_integer_counts,
)
from rawdet.detectors.torch_detector import Architecture, TorchDetector
from rawdet.export.graph_transforms import (
    convert_conditionals_to_if_nodes,
    prune_graph,
    remove_conditionals,
    simplify_model,
)
from rawdet.export.models.base import ExportNetwork
from rawdet.export.models.rcnn_retinanet import build_detectron2_network
from rawdet.export.preprocessing import CountsPreprocessor
from rawdet.export.quantization.float16 import convert_to_float16
from rawdet.export.quantization.int8 import quantize_to_int8
from rawdet.export.quantization.node_selection import select_quantizable_nodes
from rawdet.export.tracing import PROBE_OUTPUT_NAMES, ExportModel, trace_to_onnx
from rawdet.export.validation import (
    FLOAT32_TOLERANCE,
    INT8_NMS_TOLERANCE,
    INT8_TOLERANCE,
    REDUCED_PRECISION_TOLERANCE,
    ParityResult,
    ParityTolerance,
    ValidationSample,
    validate_parity,
)
from rawdet.frontends.spec import LIBRAW_FRONTEND_NAMES, RGB_FRONTEND
from rawdet.raw.io.reader import copy_if_borrowed
from rawdet.raw.resampling import plan_resampling, round_to_even_size
from rawdet.raw.sensor.config import SensorLike
from rawdet.simulation.exposure import simulate_exposure
from rawdet.utils.errors import RawError, wrap_errors

VALIDATION_FRAME_COUNT = 3
# One validation sample is darkened to this mean linear level, where the denoisers are active. Far
# below it, the front-end's gain amplifies float32 rounding beyond the parity tolerance.
_DARK_MEAN_LEVEL = 2.0**-12


class OnnxExporter:
    """An exporter for one detector, at one precision and input shape.

    Args:
        detector: the detector to export, on the CPU.
        precision: "float32", "float16" or "int8".
        shape: the (height, width) of the `counts` input of a fixed-shape graph, or None for a
            dynamic-shape graph.
        has_network: False to export only the front-end.

    Attributes:
        graph: the module that is traced.
        metadata: the metadata that is stored in the file.
        tolerance: the parity tolerance for `precision`.

    Raises:
        RawError: if `detector` cannot be exported with these options.
    """

    def __init__(
        self,
        detector: TorchDetector,
        precision: str = "float32",
        shape: tuple[int, int] | None = None,
        has_network: bool = True,
    ) -> None:
        if detector.frontend_name in LIBRAW_FRONTEND_NAMES and (shape or not has_network):
            raise RawError(
                f"the front-end {detector.frontend_name!r} is LibRaw, which cannot be part of an "
                "ONNX graph; omit --shape and --frontend-only, or choose another --frontend"
            )
        preprocessor = CountsPreprocessor(detector.size, shape) if shape else None
        network = _build_export_network(detector, preprocessor) if has_network else None
        self.detector = detector
        self.graph = ExportModel(preprocessor, detector.frontend, network)
        is_rgb = detector.frontend_name == RGB_FRONTEND
        libraw_balance = None
        if detector.frontend is None:
            libraw_balance = "as-shot" if detector.as_shot else "daylight"
        self.metadata = OnnxMetadata(
            format=ONNX_FORMAT_VERSION,
            classes=detector.class_names if network else None,
            size=detector.size,
            frontend="" if is_rgb else detector.frontend_name,
            libraw_balance=libraw_balance,
            precision=precision,
            portable=network is None or network.has_padded_output,
            canvas=network.resize_rule if network else None,
            resizable=not shape and (network is None or network.is_resizable),
            shape=shape,
            window=preprocessor.resample_plan.window if preprocessor else None,
        )
        is_hub_model = detector.architecture is Architecture.HUB
        self._float32_tolerance = REDUCED_PRECISION_TOLERANCE if is_hub_model else FLOAT32_TOLERANCE
        tolerances = {
            "int8": INT8_TOLERANCE if is_hub_model else INT8_NMS_TOLERANCE,
            "float16": REDUCED_PRECISION_TOLERANCE,
        }
        self.tolerance = tolerances.get(precision, self._float32_tolerance)

    def build_validation_sample(
        self, source: DetectorInput, sensor: SensorLike | None = None
    ) -> ValidationSample:
        """Preprocess one frame for `export`. For a fixed-shape graph, it is stretched to fit.

        Args:
            source: any input that `Detector.detect` accepts.
            sensor: the sensor config of `source`.
        """
        shape = self.metadata.shape
        if not shape:
            return self._make_sample(self.detector.preprocess(source, sensor))
        with open_input_frame(source, sensor) as frame:
            resized = convert_to_integer_counts(
                copy_if_borrowed(plan_fixed_shape_resampling(frame, shape).resample())
            )
        # Treat `shape` as the sensor's size, so that the detector resamples as the graph does.
        resized = replace(resized, sensor_size=shape, window=resized.mosaic_box)
        graph_frame = PreprocessedFrame(plan_fixed_shape_resampling(resized, shape))
        return self._make_sample(graph_frame, self.detector.preprocess(resized))

    def _make_sample(
        self, frame: PreprocessedFrame, reference_frame: PreprocessedFrame | None = None
    ) -> ValidationSample:
        return ValidationSample(
            self.graph, self.metadata, self.detector, frame, reference_frame or frame
        )

    def export(self, samples: Sequence[ValidationSample]) -> tuple[onnx.ModelProto, ParityResult]:
        """Return the ONNX model and the result of comparing it with PyTorch.

        Args:
            samples: the first is traced, and the first `VALIDATION_FRAME_COUNT` are validated, or
                more if they have too few detections. INT8 calibration uses all of them.

        Raises:
            RawError: if tracing fails, or if the model's outputs are outside the tolerance.
        """
        required_samples = [
            *samples[:VALIDATION_FRAME_COUNT],
            *self._build_perturbed_samples(samples[0]),
        ]
        extra_samples = samples[VALIDATION_FRAME_COUNT:]
        with wrap_errors("tracing", "failed", RuntimeError, TypeError, ValueError):
            model = trace_to_onnx(self.graph, samples[0].inputs)
        if self.metadata.shape:
            remove_conditionals(model)
        model = simplify_model(model)
        dynamic_operators = {"If", "Loop", "NonZero"} & {node.op_type for node in model.graph.node}
        if self.metadata.shape and dynamic_operators:
            raise RawError(
                f"the graph needs the dynamic operators {', '.join(sorted(dynamic_operators))}; "
                "export without --shape"
            )
        parity = self._validate_model(
            model, required_samples, extra_samples, self._float32_tolerance
        )
        if self.metadata.precision == "int8":
            quantize_to_int8(
                model, (sample.inputs for sample in samples), signed=bool(self.metadata.shape)
            )
            try:
                parity = self._validate_model(
                    model, samples[:VALIDATION_FRAME_COUNT], extra_samples, self.tolerance
                )
            except RawError as error:
                raise RawError(f"in INT8, {error}; pass more --frames, or omit --int8") from error
        elif self.metadata.precision == "float16":
            frames = (sample.inputs for sample in required_samples)
            convert_to_float16(model, frames, select_quantizable_nodes(model.graph))
            parity = self._validate_model(model, required_samples, extra_samples, self.tolerance)
        prune_graph(model, PROBE_OUTPUT_NAMES)
        convert_conditionals_to_if_nodes(model)
        onnx.helper.set_model_props(model, {METADATA_KEY: self.metadata.to_json()})
        return model, parity

    def _validate_model(
        self,
        model: onnx.ModelProto,
        samples: Sequence[ValidationSample],
        extra_samples: Sequence[ValidationSample],
        tolerance: ParityTolerance,
    ) -> ParityResult:
        """Compare `model` with PyTorch in ONNX Runtime, the default runtime of `load_detector`."""
        model_copy = onnx.ModelProto()
        model_copy.CopyFrom(model)
        convert_conditionals_to_if_nodes(model_copy)
        with wrap_errors(runtimes.ONNX_RUNTIME, "cannot run it", Exception):
            session = runtimes.OnnxRuntimeSession(
                model_copy.SerializeToString(), specialize_shapes=False
            )
            has_network = self.graph.network is not None
            return validate_parity(session, samples, extra_samples, tolerance, has_network)

    def _build_perturbed_samples(self, sample: ValidationSample) -> list[ValidationSample]:
        """Return darker and smaller variants of `sample`.

        They fail validation if the trace recorded a size, a proposal count or the noise level as
        a constant.
        """
        plan = sample.frame.resample_plan
        light_factor = _DARK_MEAN_LEVEL / max(float(plan.frame.linear().mean()), _DARK_MEAN_LEVEL)
        dark_frame = simulate_exposure(plan.frame, np.random.default_rng(0), (light_factor,) * 3)
        if self.metadata.shape:
            return [self.build_validation_sample(dark_frame)]
        height = round_to_even_size(0.9 * plan.shape[0])
        width = round_to_even_size(0.75 * plan.shape[1])
        perturbed_plans = (
            plan_resampling(dark_frame, plan.window, (height, width)),
            plan_resampling(plan.frame, plan.window, (32, 48)),
        )
        return [
            self._make_sample(self.detector.preprocess_with_plan(perturbed.frame, perturbed))
            for perturbed in perturbed_plans
        ]


def _build_export_network(
    detector: TorchDetector, preprocessor: CountsPreprocessor | None
) -> ExportNetwork:
    if detector.architecture is not Architecture.HUB:
        return build_detectron2_network(detector, preprocessor is not None)
    # Imported lazily, because only a hub model needs transformers.
    from rawdet.export.models.huggingface import HubExportNetwork

    shape = preprocessor.resample_plan.shape if preprocessor else None
    return HubExportNetwork(detector, shape)  # type: ignore[arg-type]
