"""LibRaw in a forked worker process."""

import sys

import numpy as np
import pytest

from tests.support.helpers import run_subprocess, write_dng

SCRIPT = """
import multiprocessing
import sys

import rawpy

import rawdet
from rawdet.raw.isp import run_isp

rawpy.imread(sys.argv[1]).postprocess()
frame = rawdet.read_raw(sys.argv[1])
worker = multiprocessing.get_context("fork").Process(target=run_isp, args=(frame,), daemon=True)
worker.start()
worker.join(60)
print(worker.exitcode)
"""


@pytest.mark.slow
def test_run_isp_does_not_deadlock_after_parent_used_openmp(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    path = write_dng(tmp_path / "a.dng", np.ones((1200, 1200)))
    assert run_subprocess([sys.executable, "-c", SCRIPT, str(path)]).stdout == "0\n"
