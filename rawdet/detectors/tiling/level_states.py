"""The temporal states of a pyramid's levels, which are stored in the one state of a sequence."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

type TemporalState = dict[str, Any]

BINNING_STATE_NAME = "binning"
"""The name of the one state that belongs to no level. Its values are NumPy arrays."""


class LevelStates:
    """The named states of one frame. The sequence's state is unchanged until `commit`.

    Args:
        sequence_state: a state whose keys are "NAME/KEY", or None outside a sequence.
    """

    def __init__(self, sequence_state: TemporalState | None) -> None:
        self._sequence_state = sequence_state
        self._previous_states = _split_states(sequence_state or {})
        self._states: dict[str, TemporalState] = {}

    def get_state(self, name: str) -> TemporalState | None:
        """Return the mutable state `name`, or None outside a sequence."""
        if self._sequence_state is None:
            return None
        return self._states.setdefault(name, self._previous_states[name])

    def commit(self) -> None:
        """Replace the sequence's state. A state that this frame did not request is dropped."""
        if self._sequence_state is not None:
            self._sequence_state.clear()
            self._sequence_state.update(_join_states(self._states))


def convert_states(
    sequence_state: TemporalState, convert: Callable[[TemporalState], TemporalState]
) -> TemporalState:
    """Return `sequence_state` with `convert` applied to the state of each level."""
    return _join_states(
        {
            name: state if name == BINNING_STATE_NAME else convert(state)
            for name, state in _split_states(sequence_state).items()
        }
    )


def _split_states(sequence_state: TemporalState) -> defaultdict[str, TemporalState]:
    states: defaultdict[str, TemporalState] = defaultdict(dict)
    for full_key, value in sequence_state.items():
        name, _, key = full_key.partition("/")
        states[name][key] = value
    return states


def _join_states(states: dict[str, TemporalState]) -> TemporalState:
    return {
        f"{name}/{key}": value for name, state in states.items() for key, value in state.items()
    }
