"""Object detection straight from camera RAW files.

Public names are imported lazily, so the front-ends work without rawpy, and reading files works
without torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rawdet.utils.errors import RawError

if TYPE_CHECKING:
    from rawdet.detectors.base import Detector
    from rawdet.detectors.detections import Detections
    from rawdet.factory import load_detector, wrap_detector
    from rawdet.frontends import build_frontend, register_frontend
    from rawdet.raw.bayer import downsample
    from rawdet.raw.frame import RawFrame
    from rawdet.raw.io.reader import read_raw
    from rawdet.raw.io.sequence import read_frames
    from rawdet.raw.sensor.config import Sensor

__version__ = "0.7.0"
__all__ = [
    "Detections",
    "Detector",
    "RawError",
    "RawFrame",
    "Sensor",
    "build_frontend",
    "downsample",
    "load_detector",
    "read_frames",
    "read_raw",
    "register_frontend",
    "wrap_detector",
]

_MODULE_BY_EXPORT = {
    "Detections": "rawdet.detectors.detections",
    "Detector": "rawdet.detectors.base",
    "RawFrame": "rawdet.raw.frame",
    "Sensor": "rawdet.raw.sensor.config",
    "build_frontend": "rawdet.frontends",
    "downsample": "rawdet.raw.bayer",
    "load_detector": "rawdet.factory",
    "read_frames": "rawdet.raw.io.sequence",
    "read_raw": "rawdet.raw.io.reader",
    "register_frontend": "rawdet.frontends",
    "wrap_detector": "rawdet.factory",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'rawdet' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_EXPORT[name]), name)
