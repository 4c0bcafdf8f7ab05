"""The errors that `map_with_progress` yields."""

from rawdet import RawError
from rawdet.utils.concurrency import map_with_progress


def test_yielded_error_keeps_its_position_and_has_no_traceback():
    def raise_error(position):
        raise RawError("damaged", position)

    ((_, error),) = map_with_progress(raise_error, [3], "test")
    assert (str(error), error.position, error.__traceback__) == ("damaged", 3, None)
