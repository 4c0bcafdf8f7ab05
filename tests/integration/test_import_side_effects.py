"""Importing and using the library leaves the host process's global state unchanged."""

import logging
import os
import subprocess
import sys
import threading

import cv2
import numpy as np
import pytest
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars

from rawdet import Sensor, load_detector, read_raw
from rawdet.detectors.onnx.runtimes import import_onnx_runtime
from rawdet.raw.io.decoder_isolation import (
    enable_decoder_stderr_filter,
    filter_decoder_stderr,
    open_tiff,
)
from tests.support.helpers import RELEASE_0_2_DIRECTORY, run_subprocess
from tests.support.tiny_models import save_tiny_model

READ_RAW_SCRIPT = """
import logging, os, sys, warnings
import cv2, numpy, PIL.Image, rawpy, tifffile, yaml

def get_global_state():
    loggers = [logging.getLogger(name) for name in (None, "tifffile", "PIL")]
    logger_states = [(logger.level, logger.handlers[:], logger.filters[:]) for logger in loggers]
    return warnings.filters[:], logger_states, sys.stderr, os.fstat(2).st_ino

expected = get_global_state()
import rawdet
rawdet.read_raw(sys.argv[1])
assert get_global_state() == expected
logging.getLogger("tifffile").warning("host message")
"""


@pytest.mark.slow
def test_read_raw_preserves_logging_warnings_and_stderr(real_data):
    result = run_subprocess(
        [sys.executable, "-c", READ_RAW_SCRIPT, real_data / "raw/panasonic_lx7.rw2"]
    )
    assert (result.returncode, result.stderr) == (0, "host message\n")


def test_read_raw_preserves_concurrent_stderr_output(tmp_path, monkeypatch, capfd):
    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((8, 8), np.uint8))
    decode = cv2.imdecode
    children = []

    def write_stderr_and_decode(*arguments):
        os.write(2, b"libpng warning: host message\n")
        children.append(subprocess.Popen("cat >&2", shell=True, stdin=subprocess.PIPE))
        return decode(*arguments)

    monkeypatch.setattr(cv2, "imdecode", write_stderr_and_decode)
    read_raw(tmp_path / "a.png", Sensor("RGGB", 0, 255))
    children[0].communicate(b"child message\n")
    assert capfd.readouterr().err == "libpng warning: host message\nchild message\n"


def test_open_tiff_suppresses_only_the_calling_threads_log(tmp_path, caplog):
    cv2.imwrite(str(tmp_path / "a.tif"), np.zeros((8, 8), np.uint8))
    warn = logging.getLogger("tifffile").warning
    with open_tiff(tmp_path / "a.tif"):
        warn("reading thread")
        thread = threading.Thread(target=warn, args=("other thread",))
        thread.start()
        thread.join()
    assert caplog.messages == ["other thread"]


@pytest.mark.parametrize(
    "decoder_message", [b"a.nef: Unexpected end of file\n", b"libpng error: CRC\n"]
)
def test_stderr_filter_removes_only_decoder_messages(capfd, decoder_message):
    with enable_decoder_stderr_filter(), filter_decoder_stderr():
        os.write(2, b"before\n" + decoder_message + b"after\n")
    assert capfd.readouterr().err == "before\nafter\n"


ONNX_SCRIPT = """
import os, sys
import cv2  # importing it sets environment variables
import rawdet

class ImportObserver:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
            print("imported")

sys.meta_path.insert(0, ImportObserver())
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
expected = dict(os.environ)
rawdet.load_detector(sys.argv[1])(sys.argv[2])
assert dict(os.environ) == expected, os.environ.items() ^ expected.items()
assert not {"torch", "detectron2"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_onnx_detector_disables_telemetry_temporarily_and_imports_no_torch():
    arguments = [
        RELEASE_0_2_DIRECTORY / "adaptive.onnx",
        RELEASE_0_2_DIRECTORY / "frames/scene.dng",
    ]
    result = run_subprocess([sys.executable, "-c", ONNX_SCRIPT, *arguments])
    assert (result.returncode, result.stdout, result.stderr) == (0, "imported\n", "")


def test_load_detector_preserves_the_onnx_runtime_log_severity(capfd):
    runtime = import_onnx_runtime()
    runtime.set_default_logger_severity(2)  # warnings, which is the default
    load_detector(RELEASE_0_2_DIRECTORY / "rgb.onnx")(RELEASE_0_2_DIRECTORY / "frames/scene.dng")
    assert not capfd.readouterr().err
    runtime.InferenceSession(RELEASE_0_2_DIRECTORY / "rgb.onnx")  # the file has unused initializers
    assert "Removing initializer" in capfd.readouterr().err


def test_load_detector_preserves_the_hugging_face_logging_settings(tmp_path, caplog, capfd):
    model = save_tiny_model(tmp_path)
    caplog.set_level(logging.NOTSET, "transformers")
    capfd.readouterr()
    with disable_progress_bars():
        load_detector(model)
        assert are_progress_bars_disabled()
    assert logging.getLogger("transformers").level == logging.NOTSET
    assert "Loading weights" not in capfd.readouterr().err
