"""Recovery of error messages from the tracebacks of worker processes."""

import traceback

import pytest

from rawdet.utils.errors import RawError, extract_remote_error_message

MESSAGE = "frame.raw: sensor.yaml is missing"


class DerivedError(RawError):
    pass


class FailingDataset:
    def __init__(self, error_type):
        self.error_type = error_type

    def __len__(self):
        return 1

    def __getitem__(self, index):
        raise self.error_type(MESSAGE) from OSError("the cause")


def capture_worker_error(error_type):
    data = pytest.importorskip("torch.utils.data")
    with pytest.raises(error_type) as raised:
        list(
            data.DataLoader(
                FailingDataset(error_type), num_workers=1, multiprocessing_context="fork"
            )
        )
    return raised.value


def format_traceback(error, cause=None):
    try:
        raise error from cause
    except Exception:
        return traceback.format_exc()


@pytest.mark.slow
@pytest.mark.parametrize("error_type", [RawError, DerivedError])
def test_raw_error_from_data_loader_worker_keeps_its_message(error_type):
    error = capture_worker_error(error_type)
    assert type(error) is error_type
    assert str(error) == MESSAGE


@pytest.mark.slow
def test_extract_message_of_builtin_error_from_data_loader_worker():
    error = capture_worker_error(ValueError)
    assert extract_remote_error_message(str(error), ValueError) == MESSAGE
    # A spawned trainer wraps the worker's traceback in its own.
    assert extract_remote_error_message(format_traceback(error), ValueError) == MESSAGE


def test_extract_message_matches_subclasses_but_not_base_classes():
    derived_text = format_traceback(DerivedError(MESSAGE))
    assert extract_remote_error_message(derived_text, RawError) == MESSAGE
    assert extract_remote_error_message(format_traceback(RawError(MESSAGE)), DerivedError) is None


def test_extract_message_ignores_the_cause_of_another_error():
    text = format_traceback(KeyError("width"), cause=RawError(MESSAGE))
    assert extract_remote_error_message(text, RawError) is None


def test_extract_message_joins_lines():
    text = format_traceback(RuntimeError("first:\n  second\nthird"))
    assert extract_remote_error_message(text, RuntimeError) == "first: second third"


def test_extract_message_returns_none_without_traceback():
    assert extract_remote_error_message("ValueError: width is 0", ValueError) is None
