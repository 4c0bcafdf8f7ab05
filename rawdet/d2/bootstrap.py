"""Imports Detectron2 on a PyTorch without `torch.jit.script`, such as 2.16. Import it first.

Detectron2 and fvcore call that function at import time, on box transforms and losses that also
work as plain Python. It is defined only while they are imported.
"""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any
from unittest.mock import patch

import detectron2
import torch


def _rebuild_map_dataset(*arguments: Any) -> Any:
    return detectron2.data.MapDataset(*arguments)


if not hasattr(torch.jit, "script"):
    with patch.object(torch.jit, "script", lambda function: function, create=True):
        import detectron2.data
        import detectron2.modeling
    # Python 3.14 does not fork a loader's workers. This makes them import this module first.
    ForkingPickler.register(
        detectron2.data.MapDataset,
        lambda dataset: (_rebuild_map_dataset, dataset.__getnewargs__()),
    )
