"""The thread count of inference sessions."""

import pytest

from rawdet.utils import concurrency


@pytest.mark.parametrize(
    ("value", "expected"), [("2", 2), (" 3,1", 3), ("64", 8), ("", 8), ("0", 8), ("many", 8)]
)
def test_count_compute_threads_respects_omp_num_threads(monkeypatch, value, expected):
    monkeypatch.setattr(concurrency, "count_available_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert concurrency.count_compute_threads() == expected
