"""Loading and saving hub models. Weights are safetensors only, and remote code never runs."""

from __future__ import annotations

import json
import logging
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

from rawdet.frontends import build_frontend
from rawdet.frontends.spec import LIBRAW_FRONTEND_NAMES
from rawdet.raw.resampling import InputSize
from rawdet.utils.errors import RawError, wrap_errors
from rawdet.utils.file_io import read_json
from rawdet.utils.huggingface import download_hub_files, parse_hub_name
from rawdet.utils.output_directory import OutputDirectory

_CONFIG_FILE = "config.json"
_PROCESSOR_FILE = "preprocessor_config.json"
_WEIGHTS_FILE = "model.safetensors"
_SETTINGS_FILE = "rawdet.json"
_FRONTEND_FILE = "frontend.safetensors"
_TRANSFORMERS_FILES = (_CONFIG_FILE, _PROCESSOR_FILE, _WEIGHTS_FILE)
RUN_FILE_NAMES = (*_TRANSFORMERS_FILES, _SETTINGS_FILE, _FRONTEND_FILE)
_FORMAT_VERSION = 3
_UNTILED_FORMAT_VERSION = 2  # has no tile_size, and is readable by earlier releases
_LOCAL_LOAD_OPTIONS: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_LOGGING_LOCK = threading.RLock()  # overlapping threads would restore each other's settings


@dataclass(frozen=True)
class PreprocessingConfig:
    """How frames are preprocessed for a hub model. The field names are the keys of rawdet.json.

    Attributes:
        frontend: the front-end's name, which may be a LibRaw front-end.
        options: the front-end's keyword arguments.
        as_shot: whether LibRaw applies the as-shot white balance instead of daylight.
        size: as in `load_detector`.
        trained_size: the input size at which rawdet fine-tuned the model, if it did. Such a model
            receives float images, which are not rounded to uint8.
        tile_size: the default of `tile` in `load_detector`, or 0 for no tiles.
    """

    frontend: str = "adaptive"
    options: dict[str, Any] = field(default_factory=dict)
    as_shot: bool = True
    size: int | None = None
    trained_size: InputSize | None = None
    tile_size: int = field(default=0, repr=False)  # the repr is part of stored fingerprints

    @property
    def input_size(self) -> InputSize | None:
        """The size that overrides the image processor's, if there is one."""
        return self.trained_size if self.size is None else InputSize.from_short_edge(self.size)


def load_pretrained_model(name: str) -> tuple[Any, Any]:
    """Load a transformers detector in float32, and return it with its image processor.

    Args:
        name: "hf://OWNER/NAME", which is downloaded if necessary, or a directory.

    Raises:
        RawError: if the model is incomplete, is not an object detector or requires remote code.
    """
    # This validates the config first: the weights of an unsupported model may be many gigabytes.
    processor = load_image_processor(name)
    directory = _locate_files(name, _TRANSFORMERS_FILES)
    if not (directory / _WEIGHTS_FILE).is_file():
        raise RawError(
            f"{name}: has no {_WEIGHTS_FILE}; other formats can contain code, so convert "
            "the weights with transformers' save_pretrained"
        )
    with (
        suppress_transformers_logging(),
        wrap_errors(name, "transformers cannot load it", Exception),
    ):
        model, report = transformers.AutoModelForObjectDetection.from_pretrained(
            directory,
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
            **_LOCAL_LOAD_OPTIONS,
        )
    return _validate_loaded_model(name, model, processor, report)


def load_image_processor(name: str) -> Any:
    """Load the image processor of a transformers detector, without its weights.

    Args:
        name: as for `load_pretrained_model`.

    Raises:
        RawError: as `load_pretrained_model` does.
    """
    _validate_config(name, _locate_files(name, [_CONFIG_FILE]))
    directory = _locate_files(name, [_CONFIG_FILE, _PROCESSOR_FILE])
    if not (directory / _PROCESSOR_FILE).is_file():
        raise RawError(
            f"{name}: has no {_PROCESSOR_FILE}; save the model's image processor beside it"
        )
    with (
        suppress_transformers_logging(),
        wrap_errors(name, "transformers cannot load it", Exception),
    ):
        return transformers.AutoImageProcessor.from_pretrained(directory, **_LOCAL_LOAD_OPTIONS)


def _locate_files(name: str, file_names: Sequence[str]) -> Path:
    """Return the directory of the model `name`, after downloading `file_names` of a hub model."""
    repository = parse_hub_name(name)
    return download_hub_files(repository, list(file_names)) if repository else Path(name)


def serialize_nondefault_settings(source: Any) -> str:
    """Return the class name of a config or image processor and its non-default values, as JSON.

    Unlike `to_json_string`, the result is unchanged if a transformers release adds a setting.
    """
    with suppress_transformers_logging():
        defaults = json.loads(json.dumps(type(source)().to_dict(), default=str))
    settings = {}
    for key, value in json.loads(json.dumps(source.to_dict(), default=str)).items():
        attribute = getattr(source, key, None)
        if isinstance(attribute, transformers.PreTrainedConfig):
            settings[key] = serialize_nondefault_settings(attribute)
        elif value != defaults.get(key) and not key.startswith(("_", "transformers_version")):
            settings[key] = value
    return json.dumps([type(source).__name__, settings], sort_keys=True)


def list_transformers_versions(directory: Path) -> list[str]:
    """Return the installed version, and the one that saved the model in `directory`, if any."""
    versions = [transformers.__version__]
    with suppress(RawError, KeyError, TypeError):
        versions.append(str(read_json(directory / _CONFIG_FILE)["transformers_version"]))
    return versions


def serialize_architecture(model: Any, processor: Any) -> dict[str, str]:
    """Return the configs of a model, without its weights, as JSON text keyed by file name.

    Args:
        model: a transformers detector.
        processor: its image processor.
    """
    return {
        _CONFIG_FILE: model.config.to_json_string(),
        _PROCESSOR_FILE: processor.to_json_string(),
    }


def load_model_from_state_dict(
    name: str, architecture: dict[str, str], state_dict: dict[str, Tensor]
) -> tuple[Any, Any]:
    """Rebuild a transformers detector, and return it with its image processor.

    Args:
        name: the name to use in error messages.
        architecture: a result of `serialize_architecture`.
        state_dict: the model's weights, with the keys of any 5.x version of transformers.

    Raises:
        RawError: as `load_pretrained_model` does.
    """
    with (
        tempfile.TemporaryDirectory() as directory,
        suppress_transformers_logging(),
        wrap_errors(name, "transformers cannot load it", Exception),
    ):
        for file_name in (_CONFIG_FILE, _PROCESSOR_FILE):
            Path(directory, file_name).write_text(architecture[file_name], encoding="utf-8")
        _validate_config(name, Path(directory))
        processor = transformers.AutoImageProcessor.from_pretrained(
            directory, **_LOCAL_LOAD_OPTIONS
        )
        config = transformers.AutoConfig.from_pretrained(directory, **_LOCAL_LOAD_OPTIONS)
        model_class: Any = transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING[type(config)]
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state_dict,
            dtype=torch.float32,
            output_loading_info=True,
        )
    return _validate_loaded_model(name, model, processor, report)


def _validate_loaded_model(
    name: str, model: Any, processor: Any, report: dict[str, Any]
) -> tuple[Any, Any]:
    """Return `model` and `processor`, or raise unless they form a complete object detector."""
    missing_keys = sorted(key for key in report["missing_keys"] if "num_batches_tracked" not in key)
    if missing_keys:
        raise RawError(
            f"{name}: lacks {len(missing_keys)} of the detector's weights, such as "
            f"{missing_keys[0]}; choose a model that was trained for object detection"
        )
    if not hasattr(processor, "post_process_object_detection"):
        raise RawError(
            f"{name}: {_PROCESSOR_FILE} defines a {type(processor).__name__}, expected an image "
            "processor for object detection; save the detector's image processor"
        )
    return model, processor


def load_preprocessing(name: str) -> tuple[PreprocessingConfig, nn.Module | None]:
    """Load the config and the front-end that `save_pretrained_model` wrote, or else the defaults.

    Args:
        name: "hf://OWNER/NAME" or a directory.

    Returns:
        The config, and the front-end, which is None for LibRaw.

    Raises:
        RawError: if a file is damaged, or was written by a newer version.
    """
    path = Path(name, _SETTINGS_FILE)
    if parse_hub_name(name) or not path.is_file():
        return PreprocessingConfig(), build_frontend(PreprocessingConfig.frontend)
    with wrap_errors(path, "not written by rawdet", KeyError, TypeError, AttributeError):
        settings = read_json(path)
        format_version = settings.pop("format")
        if format_version > _FORMAT_VERSION:
            raise RawError(
                f"{name}: has format version {format_version}, expected at most "
                f"{_FORMAT_VERSION}; upgrade rawdet to open it"
            )
        trained_size = settings.pop("trained_size", None)
        config = PreprocessingConfig(
            **settings, trained_size=InputSize(**trained_size) if trained_size else None
        )
    if config.frontend in LIBRAW_FRONTEND_NAMES:
        return config, None
    frontend = build_frontend(config.frontend, **config.options)
    with wrap_errors(path.with_name(_FRONTEND_FILE), "damaged", Exception):
        frontend.load_state_dict(load_file(path.with_name(_FRONTEND_FILE)))
    return config, frontend


def save_pretrained_model(
    output_directory: OutputDirectory,
    model: Any,
    processor: Any,
    config: PreprocessingConfig,
    frontend: nn.Module | None,
) -> None:
    """Write a standard transformers directory, plus the front-end and its config.

    Args:
        output_directory: receives the files in `RUN_FILE_NAMES`.
        model: a transformers detector.
        processor: its image processor.
        config: the front-end's name and options, and the input size.
        frontend: the front-end, or None for LibRaw.
    """
    settings = {"format": _FORMAT_VERSION, **asdict(config)}
    if not config.tile_size:
        del settings["tile_size"]
        settings["format"] = _UNTILED_FORMAT_VERSION
    output_directory.write_json(_SETTINGS_FILE, settings)
    frontend_state = {} if frontend is None else frontend.state_dict()
    frontend_state = {key: tensor.cpu().contiguous() for key, tensor in frontend_state.items()}
    output_directory.write_bytes(_FRONTEND_FILE, save(frontend_state))
    with save_to_temporary_directory(model, output_directory.directory) as temporary_directory:
        with suppress_transformers_logging():
            processor.save_pretrained(temporary_directory)
        # config.json is written last, because its presence marks the directory as a model.
        for file_name in reversed(_TRANSFORMERS_FILES):
            with output_directory.write_atomically(file_name) as target_path:
                (temporary_directory / file_name).rename(target_path)


@contextmanager
def save_to_temporary_directory(
    model: Any, parent_directory: Path, original_keys: bool = True
) -> Iterator[Path]:
    """Yield a temporary directory with the config.json and model.safetensors of `model`.

    Args:
        model: a transformers detector.
        parent_directory: contains the temporary directory. It is created if necessary.
        original_keys: whether to undo the renaming of keys that transformers did on loading.
    """
    state_dict = {key: tensor.contiguous() for key, tensor in model.state_dict().items()}
    with wrap_errors(parent_directory / _WEIGHTS_FILE, "cannot be written", SafetensorError):
        parent_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=parent_directory) as name:
            with suppress_transformers_logging():
                model.save_pretrained(
                    name, state_dict=state_dict, save_original_format=original_keys
                )
            directory = Path(name)
            # safetensors ignores the umask, and makes its file readable by the owner only.
            shutil.copymode(directory / _CONFIG_FILE, directory / _WEIGHTS_FILE)
            yield directory


def _validate_config(name: str, directory: Path) -> None:
    """Raise unless config.json describes an object detector that needs no remote code."""
    config = read_json(directory / _CONFIG_FILE) if (directory / _CONFIG_FILE).is_file() else {}
    config = config if isinstance(config, dict) else {}
    model_type = str(config.get("model_type", ""))
    is_detector = model_type in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES
    if _references_hub_kernel(config) or ("auto_map" in config and not is_detector):
        raise RawError(
            f"{name}: needs code from the hub, which rawdet never runs; choose a model that "
            "transformers itself implements"
        )
    weights_name = config.get("transformers_weights", _WEIGHTS_FILE)
    if weights_name != _WEIGHTS_FILE:
        raise RawError(
            f"{name}: transformers_weights must be {_WEIGHTS_FILE!r}, got {weights_name!r}; "
            "save the model with save_pretrained"
        )
    if model_type.startswith("pp_ocr"):
        raise RawError(
            f"{name}: is a {model_type!r} model, which predicts a text mask instead of boxes and "
            "classes; choose an object detector such as hf://facebook/detr-resnet-50"
        )
    if not is_detector:
        description = f"a {model_type!r} model, " if model_type else ""
        raise RawError(
            f"{name}: is {description}not an object detector that transformers "
            f"{transformers.__version__} supports; choose one such as hf://facebook/detr-resnet-50"
        )


def _references_hub_kernel(config: dict[str, Any], is_implementation: bool = False) -> bool:
    """Detect an attention kernel named OWNER/NAME, which transformers would download and import."""
    for key, value in config.items():
        is_implementation_key = is_implementation or "implementation" in key
        if isinstance(value, dict):
            if _references_hub_kernel(value, is_implementation_key):
                return True
        elif is_implementation_key and "/" in str(value):
            return True
    return False


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Suppress transformers' progress bars and loading report. Callers validate the report."""
    logger = transformers.utils.logging.get_logger()
    # `disable_progress_bar` would also overwrite huggingface_hub's settings, irreversibly.
    set_tqdm_hook = transformers.utils.logging.set_tqdm_hook
    with _LOGGING_LOCK, ExitStack() as cleanup:
        cleanup.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        previous_hook = set_tqdm_hook(
            lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True})
        )
        cleanup.callback(set_tqdm_hook, previous_hook)
        yield
