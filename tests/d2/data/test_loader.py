"""The training data loader."""

import itertools

import numpy as np

from rawdet.d2.data.loader import ResumableDataLoader
from tests.support.training import make_tiny_config


def test_loader_shards_one_batch_sequence_across_processes(tmp_path, monkeypatch):
    records = [
        {"id": index, "width": 2 + index % 2, "height": 2, "annotations": []} for index in range(8)
    ]
    overrides = "SOLVER.IMS_PER_BATCH 4 DATALOADER.ASPECT_RATIO_GROUPING True".split()
    cfg = make_tiny_config(tmp_path, *overrides)

    def load_batches(rank, world_size, start_iter):
        """Return the batches before iteration 4, as sets of (record id, random number)."""
        monkeypatch.setattr("detectron2.utils.comm.get_rank", lambda: rank)
        monkeypatch.setattr("detectron2.utils.comm.get_world_size", lambda: world_size)
        loader = ResumableDataLoader(cfg, records, lambda record: (record["id"], np.random.rand()))
        loader.start_iter = start_iter
        return [set(batch) for batch in itertools.islice(loader, 4 - start_iter)]

    batches = load_batches(0, 1, 0)
    assert sorted(record_id for batch in batches[:2] for record_id, _ in batch) == list(range(8))
    assert all(len({record_id % 2 for record_id, _ in batch}) == 1 for batch in batches)
    assert len({random_number for batch in batches for _, random_number in batch}) == 16
    shards = list(zip(load_batches(0, 2, 1), load_batches(1, 2, 1), strict=True))
    assert [first | second for first, second in shards] == batches[1:]
    assert not any(first & second for first, second in shards)
