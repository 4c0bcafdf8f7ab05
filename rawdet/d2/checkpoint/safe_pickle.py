"""Reading `.pkl` and `.pth` files as data. An unrestricted unpickler can call any function.

NumPy's constructors accept object dtypes and raw pointers, so proxies are called in their place.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
import warnings
import zipfile
from collections import OrderedDict
from contextlib import suppress
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from rawdet.utils.errors import RawError

MIN_TORCH_VERSION = "2.6"
"""In earlier versions, a file can execute code despite `weights_only=True`."""

_LEGACY_MAGIC_NUMBER = torch.serialization.MAGIC_NUMBER
_LEGACY_HEADER_BYTE_COUNT = 64  # covers the first pickle, which contains the magic number


class _DtypeProxy:
    """Replaces `numpy.dtype` during unpickling, and decodes only numeric types."""

    def __init__(self, type_code: str, *_: object) -> None:
        self.type_code = type_code
        self.byte_order = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    @property
    def is_numeric(self) -> bool:
        return bool(re.fullmatch(r"[biuf]\d", self.type_code))

    def decode_buffer(self, data: bytes | str) -> np.ndarray:
        """Return `data` as a flat array in native byte order."""
        if not self.is_numeric:
            raise ValueError(f"expected a numeric array, got dtype {self.type_code}")
        dtype = np.dtype(self.type_code).newbyteorder(self.byte_order)  # type: ignore[arg-type]
        buffer = data.encode("latin1") if isinstance(data, str) else data  # Python 2 pickles a str
        return np.frombuffer(buffer, dtype).astype(self.type_code)


class _ArrayProxy:
    """Replaces `numpy.ndarray` during unpickling, and stores its state for `convert_to_tensor`."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        # NumPy's state tuple can start with a version number, which is skipped.
        self.shape, self.dtype, self.is_fortran, self.data = state[-4:]


def _rebuild_array(
    data: bytes, dtype: _DtypeProxy, shape: tuple[int, ...], order: str
) -> _ArrayProxy:
    array = _ArrayProxy()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


def _rebuild_scalar(dtype: _DtypeProxy, data: bytes | str) -> float | None:
    """Return the NumPy scalar in `data` as a Python number, or None if `dtype` is not numeric."""
    return dtype.decode_buffer(data).item() if dtype.is_numeric else None


_NUMPY_PROXIES: dict[str, Any] = {"numpy.dtype": _DtypeProxy, "numpy.ndarray": _ArrayProxy} | {
    f"numpy.{core_module}.{name}": proxy
    for core_module in ("core", "_core")  # NumPy 1 and 2
    for name, proxy in (
        ("multiarray._reconstruct", _ArrayProxy),
        ("multiarray.scalar", _rebuild_scalar),
        ("numeric._frombuffer", _rebuild_array),
    )
}


def convert_to_tensor(value: Any) -> Tensor:
    """Convert an array, tensor or number from `read_pickle` or `read_torch_file` to a tensor."""
    if isinstance(value, _ArrayProxy):
        order = "F" if value.is_fortran else "C"
        value = value.dtype.decode_buffer(value.data).reshape(value.shape, order=order)
    return torch.as_tensor(value)


def read_pickle(path: str) -> Any:
    """Read a pickle of containers, NumPy arrays and tensors. Arrays need `convert_to_tensor`.

    Args:
        path: the `.pkl` file. Non-numeric NumPy scalars in it are read as None.

    Raises:
        RawError: if the file refers to any other class or function.
    """
    with open(path, "rb") as file:
        return _RestrictedUnpickler(file, path).load()


def read_torch_file(path: str, stream: IO[bytes] | None = None) -> Any:
    """Read the output of `torch.save` onto the CPU. NumPy arrays need `convert_to_tensor`.

    Args:
        path: the file to read, or only its name for error messages if `stream` is given.
        stream: serialized data to read instead of the file.

    Raises:
        RawError: if the file contains code or uses an unsupported pickle protocol, or if torch is
            older than `MIN_TORCH_VERSION`.
        ValueError: if the pickle data is corrupt.
    """
    if torch.__version__ < MIN_TORCH_VERSION:  # a TorchVersion, which compares numerically
        raise RawError(
            f"{path}: torch {torch.__version__} cannot open a checkpoint safely; "
            f"install torch {MIN_TORCH_VERSION} or later"
        )
    try:
        with (
            torch.serialization.safe_globals(
                [(proxy, name) for name, proxy in _NUMPY_PROXIES.items()]
            ),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(stream or path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:  # torch's message suggests an unsafe load
        if match := re.search(r"GLOBAL (\S+)", str(error)):
            raise _make_disallowed_global_error(path, match[1]) from error
        protocol = None if stream else _detect_pickle_protocol(path)
        if protocol not in (None, torch.serialization.DEFAULT_PROTOCOL):
            raise RawError(
                f"{path}: was saved with pickle protocol {protocol}, which torch cannot read "
                "safely; ask its author to save it with torch.save's default protocol"
            ) from error
        raise ValueError("it is corrupt, or not from torch.save") from error


def _detect_pickle_protocol(path: str) -> int | None:
    """Return the pickle protocol of a `torch.save` file without loading it; None if malformed."""
    with suppress(ValueError, StopIteration, zipfile.BadZipFile), open(path, "rb") as file:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(file) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                operations = list(pickletools.genops(archive.read(name)))
        else:
            operations = list(pickletools.genops(file.read(_LEGACY_HEADER_BYTE_COUNT)))
            if all(argument != _LEGACY_MAGIC_NUMBER for _, argument, _ in operations):
                return None
        opcode, argument, _ = operations[0]
        return argument if opcode.name == "PROTO" else 1
    return None


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that resolves only an allowlist of globals."""

    def __init__(self, file: IO[bytes], path: str) -> None:
        super().__init__(file, encoding="latin1")
        self._path = path
        self._allowed_globals = _NUMPY_PROXIES | {
            "collections.OrderedDict": OrderedDict,
            "_codecs.encode": lambda text, _: text.encode("latin1"),  # bytes, up to protocol 2
            "__builtin__.bytes": lambda: b"",
            "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "torch.storage._load_from_bytes": lambda data: read_torch_file(path, io.BytesIO(data)),
        }

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self._allowed_globals:
            raise _make_disallowed_global_error(self._path, f"{module}.{name}")
        return self._allowed_globals[f"{module}.{name}"]


def _make_disallowed_global_error(path: str, name: str) -> RawError:
    return RawError(
        f"{path}: holds Python code ({name!r:.80}), which is never executed; "
        "ask its author for a file with only the tensors"
    )
