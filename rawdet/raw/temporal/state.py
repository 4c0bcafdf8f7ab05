"""The entries that temporal merging keeps in a sequence's temporal state, and when they reset."""

from __future__ import annotations

from typing import Any

import numpy as np

from rawdet.raw.resampling import ResamplePlan
from rawdet.raw.temporal.merge import MergeHistory, MergeResult, merge_frame

MERGE_KEY_PREFIX = "merge."
"""The prefix of the keys of these entries, whose values are NumPy arrays."""

_HISTORY_KEYS = [MERGE_KEY_PREFIX + name for name in MergeHistory._fields]
_CLOCK_KEY = MERGE_KEY_PREFIX + "clock"  # the last timestamp, and the interval before it
# An interval is a gap if it exceeds this multiple of the previous one, clipped to these seconds.
_GAP_RATIO = 3
_GAP_SECONDS_RANGE = (0.5, 2.0)


def merge_into_state(
    plan: ResamplePlan,
    temporal_state: dict[str, Any],
    timestamp: float | None = None,
    is_enabled: bool = True,
) -> MergeResult:
    """Merge a frame with the history in `temporal_state`, and store the new history there.

    A cut or a gap in the timestamps clears the front-end's entries too, so that the frame is
    processed as if it were alone.

    Args:
        plan: the frame, and the region and shape at which to merge it.
        temporal_state: the state of the frame's sequence, initially empty.
        timestamp: the frame's capture time in seconds, or None if unknown.
        is_enabled: if False, only the timestamps are checked.
    """
    clock = {}
    if timestamp is not None:
        last_timestamp, last_interval = temporal_state.get(_CLOCK_KEY, (timestamp, 0))
        interval = timestamp - last_timestamp
        if not 0 <= interval <= np.clip(_GAP_RATIO * last_interval, *_GAP_SECONDS_RANGE):
            temporal_state.clear()
        clock[_CLOCK_KEY] = np.array([timestamp, interval], np.float64)
    history = None
    if _HISTORY_KEYS[0] in temporal_state:
        history = MergeHistory(*(temporal_state[key] for key in _HISTORY_KEYS))
    result = merge_frame(plan, history) if is_enabled else MergeResult(plan)
    for key in list(temporal_state) if result.is_cut else _HISTORY_KEYS:
        temporal_state.pop(key, None)
    temporal_state.update(clock)
    if result.history:
        temporal_state.update(zip(_HISTORY_KEYS, result.history, strict=True))
    return result
