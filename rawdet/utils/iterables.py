"""Sampling, joining and batching of sequences."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Return at most `max_count` evenly spaced items, in order, from the first to the last."""
    fractional_indices = np.linspace(0, len(items) - 1, max_count if len(items) else 0)
    return [items[index] for index in np.unique(fractional_indices.round().astype(int))]


def join_truncated(strings: Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` strings with commas, followed by the number of the others."""
    text = ", ".join(strings[:max_count])
    if len(strings) > max_count:
        text += f" and {len(strings) - max_count} more"
    return text


def iterate_batches[Item](items: Iterable[Item], batch_size: int) -> Iterator[list[Item]]:
    """Yield lists of up to `batch_size` items. If `items` raises, yield the partial batch first."""
    batch: list[Item] = []
    iteration_error = None
    try:
        for item in items:
            batch.append(item)
            if len(batch) == batch_size:
                yield batch
                batch = []
    except Exception as error:
        iteration_error = error
    if batch:
        yield batch
    if iteration_error:
        raise iteration_error
