"""ONNX Runtime and OpenVINO behind one interface, with the telemetry of both turned off."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from rawdet.utils.concurrency import count_compute_threads
from rawdet.utils.errors import RawError, StrPath

ONNX_RUNTIME = "onnxruntime"
OPENVINO = "openvino"
RUNTIMES = (ONNX_RUNTIME, OPENVINO)

DYNAMIC_AXES = {
    "image": {2: "height", 3: "width"},
    "canvas": {0: "canvas_height", 1: "canvas_width"},
}
"""The axes of a graph's inputs that may change from frame to frame."""

# Enough for one camera in landscape and portrait. Each compiled model holds a copy of the weights.
_MAX_SPECIALIZED_SHAPES = 2
_CPU_PROVIDER = "CPUExecutionProvider"
_CUDA_PROVIDER = "CUDAExecutionProvider"
_IMPORT_LOCK = threading.Lock()

NamedArrays = dict[str, np.ndarray]
NamedShapes = dict[str, tuple[int, ...]]
CompiledModel = Callable[[Sequence[str], NamedArrays], list[np.ndarray]]


def import_onnx_runtime() -> Any:
    """Import ONNX Runtime with telemetry disabled, unless the environment already configures it."""
    # The runtime reads the variable once, during the import.
    with _add_missing_entry(os.environ, "ORT_DISABLE_TELEMETRY", "1"):
        import onnxruntime
    return onnxruntime


def import_openvino() -> Any:
    """Import OpenVINO with `openvino_telemetry` hidden, so that it reports to a no-op stub."""
    with _add_missing_entry(sys.modules, "openvino_telemetry", None):
        import openvino
    return openvino


@contextmanager
def _add_missing_entry(mapping: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    """Set `mapping[key]` for the duration of the context, unless `key` is already present."""
    with _IMPORT_LOCK, ExitStack() as cleanup:
        if key not in mapping:
            mapping[key] = value
            cleanup.callback(mapping.pop, key)
        yield


def has_cuda_provider() -> bool:
    """Return whether the installed ONNX Runtime was built with CUDA support."""
    return _CUDA_PROVIDER in import_onnx_runtime().get_available_providers()


class RuntimeSession:
    """A thread-safe ONNX session that compiles the graph for the shapes of its inputs."""

    def __init__(self) -> None:
        self._compiled_models: dict[object, CompiledModel] = {}
        self._compile_lock = threading.Lock()

    def run(self, output_names: Sequence[str], inputs: NamedArrays) -> list[np.ndarray]:
        """Run the graph, and return the requested outputs in order.

        Args:
            output_names: the names of the outputs to return.
            inputs: the input arrays by name. Those that the graph does not use are ignored.
        """
        shapes = {name: array.shape for name, array in inputs.items() if name in DYNAMIC_AXES}
        return self._get_compiled_model(shapes)(output_names, inputs)

    def compile_dynamic_model(self) -> None:
        """Compile the graph with its declared shapes now, to raise any error before a frame."""
        self._get_compiled_model({})

    def _get_compiled_model(self, shapes: NamedShapes) -> CompiledModel:
        with self._compile_lock:
            if tuple(shapes.items()) not in self._compiled_models:
                shapes = self._select_compile_shapes(shapes)
            key = tuple(shapes.items())
            if key not in self._compiled_models:
                self._compiled_models[key] = self._compile_model(shapes)
            return self._compiled_models[key]

    def _select_compile_shapes(self, shapes: NamedShapes) -> NamedShapes:
        """Return the shapes to compile for, given uncached `shapes`. Empty means dynamic."""
        raise NotImplementedError

    def _compile_model(self, shapes: NamedShapes) -> CompiledModel:
        raise NotImplementedError


class OnnxRuntimeSession(RuntimeSession):
    """A session in ONNX Runtime.

    Args:
        model_bytes: the serialized ONNX model.
        specialize_shapes: whether to compile a static-shape model for each of the first two input
            shapes. All other shapes share one dynamic-shape model.
        gpu_index: the CUDA device to use, or None for the CPU.
        require_gpu: whether to raise if CUDA fails to start, instead of falling back to the CPU.
    """

    def __init__(
        self,
        model_bytes: bytes,
        specialize_shapes: bool = True,
        gpu_index: int | None = None,
        require_gpu: bool = False,
    ) -> None:
        super().__init__()
        self._max_specialized_shapes = _MAX_SPECIALIZED_SHAPES if specialize_shapes else 0
        self._runtime = import_onnx_runtime()
        self._model_bytes = model_bytes
        self._gpu_index = gpu_index
        self._may_fall_back = gpu_index is not None and not require_gpu
        if gpu_index is not None:
            self._runtime.preload_dlls()  # loads the CUDA libraries that pip installed

    def _select_compile_shapes(self, shapes: NamedShapes) -> NamedShapes:
        return shapes if len(self._compiled_models) < self._max_specialized_shapes else {}

    def _compile_model(self, shapes: NamedShapes) -> CompiledModel:
        options = self._runtime.SessionOptions()
        options.log_severity_level = 4  # fatal errors only
        options.intra_op_num_threads = count_compute_threads()
        # Spinning between calls would compete with the threads that decode the next file.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        for name, shape in shapes.items():
            for axis, axis_name in DYNAMIC_AXES[name].items():
                options.add_free_dimension_override_by_name(axis_name, shape[axis])
        # TF32 has ten bits of mantissa, too few for sensor counts.
        cuda_options = {"device_id": self._gpu_index, "use_tf32": 0}
        use_gpu = self._gpu_index is not None
        providers = [(_CUDA_PROVIDER, cuda_options), _CPU_PROVIDER] if use_gpu else [_CPU_PROVIDER]
        session = self._runtime.InferenceSession(
            self._model_bytes, options, providers, enable_fallback=int(self._may_fall_back)
        )
        if use_gpu and not self._may_fall_back and _CUDA_PROVIDER not in session.get_providers():
            raise RawError(
                f"ONNX Runtime cannot start on cuda:{self._gpu_index}; use the device cpu"
            )
        input_names = [graph_input.name for graph_input in session.get_inputs()]
        return lambda output_names, inputs: session.run(
            list(output_names), {name: inputs[name] for name in input_names}
        )


class GraphFunction:
    """A small, already simplified graph in ONNX Runtime on the CPU. Calls are thread-safe.

    Its threads never spin, so it can run beside a detector's session.

    Args:
        path: the .onnx file.
        is_multithreaded: whether to use `count_compute_threads` threads, or only the caller's.
    """

    def __init__(self, path: StrPath, is_multithreaded: bool = False) -> None:
        runtime = import_onnx_runtime()
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # fatal errors only
        options.intra_op_num_threads = count_compute_threads() if is_multithreaded else 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = runtime.InferenceSession(path, options, [_CPU_PROVIDER])
        self._input_names = [tensor.name for tensor in self._session.get_inputs()]
        self._output_names = [tensor.name for tensor in self._session.get_outputs()]

    def __call__(self, inputs: NamedArrays) -> NamedArrays:
        """Return every output by name. Entries of `inputs` that the graph lacks are ignored."""
        outputs = self._session.run(None, {name: inputs[name] for name in self._input_names})
        return dict(zip(self._output_names, outputs, strict=True))


class OpenVinoSession(RuntimeSession):
    """A session in OpenVINO, which runs on the CPU in the precision that the file specifies.

    Args:
        model_bytes: the serialized ONNX model.
    """

    def __init__(self, model_bytes: bytes) -> None:
        super().__init__()
        self._core = import_openvino().Core()
        self._model = self._core.read_model(model_bytes)

    def _select_compile_shapes(self, shapes: NamedShapes) -> NamedShapes:
        """Always return static shapes, and evict the oldest compiled model if the cache is full.

        With dynamic shapes, OpenVINO divides integers as floats and pads incorrectly.
        """
        if len(self._compiled_models) >= _MAX_SPECIALIZED_SHAPES:
            del self._compiled_models[next(iter(self._compiled_models))]
        return shapes

    def _compile_model(self, shapes: NamedShapes) -> CompiledModel:
        model = self._model.clone()
        input_names = [graph_input.any_name for graph_input in model.inputs]
        shapes = {name: shape for name, shape in shapes.items() if name in input_names}
        if shapes:
            model.reshape({name: list(shape) for name, shape in shapes.items()})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": count_compute_threads(),
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # with pinning, two processes would use the same cores
            # The default is bfloat16 on CPUs that support it, even for the front-end.
            "INFERENCE_PRECISION_HINT": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        request = self._core.compile_model(model, "CPU", settings).create_infer_request()
        # A request holds the tensors of one frame, and already uses every core.
        request_lock = threading.Lock()

        def run_request(output_names: Sequence[str], inputs: NamedArrays) -> list[np.ndarray]:
            with request_lock:
                request.infer({name: inputs[name] for name in input_names}, share_outputs=True)
                return [request.get_tensor(name).data.copy() for name in output_names]

        return run_request
