"""`rawdet export`: write a model as one ONNX file, or its tone curve as a lookup table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from rawdet.detectors.base import Detector
from rawdet.detectors.inputs import DetectorInput
from rawdet.detectors.onnx.detector import read_onnx_file, validate_aspect_ratio
from rawdet.detectors.onnx.protobuf import MAX_ONNX_BYTES
from rawdet.detectors.third_party.onnx_detector import ThirdPartyOnnxDetector
from rawdet.detectors.torch_detector import TorchDetector, build_untrained_frontend_on_device
from rawdet.export.exporter import VALIDATION_FRAME_COUNT, OnnxExporter
from rawdet.export.lookup_table import format_lookup_table
from rawdet.export.third_party.exporter import JoinedExporter
from rawdet.export.validation import MIN_DETECTIONS, ParityResult, ValidationSample
from rawdet.factory import DEFAULT_MODEL, load_detector, validate_input_size
from rawdet.frontends.curves import CurveFrontend
from rawdet.labels.label_set import raise_if_errors
from rawdet.raw.io.reader import read_raw
from rawdet.raw.resampling import InputSize
from rawdet.raw.sensor.config import SensorLike
from rawdet.simulation.scenes import generate_scene_frame
from rawdet.utils.errors import RawError, StrPath, prefix_errors
from rawdet.utils.iterables import sample_evenly
from rawdet.utils.output_directory import OutputDirectory

MAX_VALIDATION_FRAMES = 32

type _FrameSource = tuple[DetectorInput, SensorLike | None]


def export_onnx(
    model: StrPath | None,
    output_path: Path,
    frame_paths: Sequence[Path] = (),
    sensor: SensorLike | None = None,
    int8: bool = False,
    *,
    half: bool = False,
    shape: tuple[int, int] | None = None,
    size: int | None = None,
    frontend: str | None = None,
    frontend_only: bool = False,
    config: StrPath | None = None,
) -> ParityResult:
    """Export a model to ONNX. The file is written only if its outputs match PyTorch's.

    Args:
        model: As in `load_detector`. A third-party .onnx file is joined to the front-end. With
            `frontend_only`, None exports an untrained front-end.
        output_path: The .onnx file to write.
        frame_paths: The frames for validation and calibration. The fallbacks are the run's
            training set, and then synthetic scenes.
        sensor: The sensor config for `frame_paths`.
        int8: Whether to quantize the network to INT8.
        half: Whether to convert the network to float16.
        shape: The (height, width) of the sensor in pixels, for a fixed-shape graph.
        size: As in `load_detector`.
        frontend: As in `load_detector`.
        frontend_only: Whether to export the front-end without the network.
        config: As in `load_detector`.

    Returns:
        The result of comparing the exported graph with PyTorch.
    """
    if sum([int8, half, frontend_only]) > 1:
        raise RawError("give only one of --int8, --half and --frontend-only")
    if int8:
        precision = "int8"
    elif half:
        precision = "float16"
    else:
        precision = "float32"
    exporter: OnnxExporter | JoinedExporter
    if frontend_only and model is None:
        model = frontend or "adaptive"
        detector: Detector = _build_frontend_only_detector(model, size)
    else:
        model = model or DEFAULT_MODEL
        detector = _load_source_detector(model, frontend, size, config)
    with prefix_errors(model):
        if isinstance(detector, ThirdPartyOnnxDetector):
            if precision != "float32" and not frame_paths:
                raise RawError(
                    "--int8 and --half require frames that contain objects; give --frames"
                )
            joined_exporter = JoinedExporter(
                detector, frontend or "adaptive", precision, shape, size
            )
            exporter = joined_exporter.frontend_exporter if frontend_only else joined_exporter
        else:
            assert isinstance(detector, TorchDetector)
            if not frontend_only:
                _validate_weight_size(detector)
            exporter = OnnxExporter(detector, precision, shape, not frontend_only)
    output_directory = _open_output_directory(
        model,
        output_path,
        int8,
        frontend_only=frontend_only,
        half=half,
        shape=shape,
        size=size,
        frontend=frontend,
    )
    if shape:
        for path in sample_evenly(frame_paths, VALIDATION_FRAME_COUNT):
            validate_aspect_ratio(path, shape, read_raw(path, sensor))
    sampler = exporter.frontend_exporter if isinstance(exporter, JoinedExporter) else exporter
    source_groups = _iterate_source_groups(sampler.detector, frame_paths, sensor, int8)
    samples = _collect_validation_samples(sampler, source_groups)
    try:
        onnx_model, parity = exporter.export(samples)
    except RawError as error:
        raise RawError(f"{output_path}: not written: {error}") from error
    output_directory.write_bytes(output_path.name, onnx_model.SerializeToString())
    return parity


def export_lookup_table(
    model: StrPath,
    output_path: Path,
    bits: int,
    frontend: str | None = None,
    config: StrPath | None = None,
) -> None:
    """Write the tone curve of a model's front-end as a CSV lookup table.

    Args:
        model: As in `load_detector`. Its front-end must be a `CurveFrontend`.
        output_path: The .csv file to write.
        bits: The input bit depth. The table has `2**bits` entries.
        frontend: As in `load_detector`.
        config: As in `load_detector`.
    """
    detector = _load_source_detector(model, frontend, None, config)
    curve = detector.frontend if isinstance(detector, TorchDetector) else None
    if not isinstance(curve, CurveFrontend):
        raise RawError(
            f"{model}: its front-end is not one curve for all frames, so it has no lookup table"
        )
    output_directory = _open_output_directory(model, output_path, bits, frontend=frontend)
    output_directory.write_text(output_path.name, format_lookup_table(curve, bits))


def _load_source_detector(
    model: StrPath, frontend: str | None, size: int | None, config: StrPath | None
) -> Detector:
    """Load a `TorchDetector`, or a third-party ONNX file, to whose exporter `size` is left."""
    if Path(model).suffix.lower() != ".onnx" or config:
        return load_detector(model, frontend, size, "cpu", config=config, tile=False)
    validate_input_size(size)
    model_bytes, metadata = read_onnx_file(model)
    if metadata:
        raise RawError(f"{model}: is exported already; give the model that it was exported from")
    return ThirdPartyOnnxDetector(Path(model), model_bytes, default_size=size, device="cpu")


def _validate_weight_size(detector: TorchDetector) -> None:
    byte_count = sum(parameter.nbytes for parameter in detector.model.parameters())
    if byte_count >= MAX_ONNX_BYTES:
        raise RawError(
            f"its weights take {byte_count / 2**30:.1f} GB, "
            "above the limit of 2 GB for an ONNX file"
        )


def _build_frontend_only_detector(frontend_spec: str, size: int | None) -> TorchDetector:
    """Build a detector that has an untrained front-end and no network."""
    validate_input_size(size)
    device = torch.device("cpu")
    input_size = InputSize()
    if size:
        max_size = InputSize.from_short_edge(size).max_size
        input_size = InputSize(min_size=size, max_size=max_size, enlarge=False)
    frontend = build_untrained_frontend_on_device(frontend_spec, device)
    return TorchDetector([], input_size, frontend_spec, frontend, device)


def _open_output_directory(
    model: StrPath, output_path: Path, int8_or_bits: int, **options: object
) -> OutputDirectory:
    """Open the output's directory so that only an export of the same model and options is replaced.

    The names and order of `options` are hashed into stored owner tags, so they must not change.
    """
    output_directory = OutputDirectory(
        output_path.parent, "export", "delete it, or choose another --output"
    )
    explicit_options = [
        (key, value) for key, value in options.items() if value is not None and value is not False
    ]
    # A hub model's name is not a path, so its tag must not depend on the working directory.
    source = model if Path(model).exists() else Path("/", model)
    output_directory.owner_tag = output_directory.make_owner_tag(
        source, int8_or_bits, *explicit_options
    )
    output_directory.prepare_outputs([output_path.name])
    return output_directory


def _collect_validation_samples(
    exporter: OnnxExporter, source_groups: Iterator[list[_FrameSource]]
) -> list[ValidationSample]:
    """Sample one group after another, until the samples have `MIN_DETECTIONS` detections."""
    samples: list[ValidationSample] = []
    detection_count = 0
    for sources in source_groups:
        new_samples = [
            exporter.build_validation_sample(source, sensor)
            for source, sensor in sample_evenly(sources, MAX_VALIDATION_FRAMES)
        ]
        samples += new_samples
        if exporter.graph.network is None:
            break
        for sample in new_samples:
            if sample.is_blank:
                continue
            scores = sample.reference_detections[1]
            detection_count += int((scores >= exporter.tolerance.min_score).sum())
            if detection_count >= MIN_DETECTIONS:
                return samples
    return samples


def _iterate_source_groups(
    detector: TorchDetector, frame_paths: Sequence[Path], sensor: SensorLike | None, int8: bool
) -> Iterator[list[_FrameSource]]:
    """Yield the user's frames, then the training set if it is available, then synthetic scenes."""
    if frame_paths:
        yield [(path, sensor) for path in frame_paths]
    try:
        yield _list_training_frames(detector)
    except RawError as error:
        if int8 and not frame_paths:
            raise RawError(
                f"--int8 requires frames for calibration; give --frames ({error})"
            ) from error
    yield [(generate_scene_frame(seed), None) for seed in range(MAX_VALIDATION_FRAMES)]


def _list_training_frames(detector: TorchDetector) -> list[_FrameSource]:
    records = []
    if detector.cfg:
        from rawdet.d2.data.catalog import read_dataset_labels  # a hub model needs no Detectron2

        label_sets = [read_dataset_labels(name) for name in detector.cfg.DATASETS.TRAIN]
        raise_if_errors([error for labels in label_sets for error in labels.missing_file_errors])
        records = [record for labels in label_sets for record in labels.records]
    if not records:
        raise RawError("the model has no training set")
    return [(record["file_name"], record.get("sensor")) for record in records]
