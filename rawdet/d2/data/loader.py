"""The training data loader, whose batches depend only on the seed and the iteration."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetFromList, MetadataCatalog, get_detection_dataset_dicts
from detectron2.utils import comm
from torch.utils.data import DataLoader, Dataset

from rawdet.d2.compat import compute_repeat_factors
from rawdet.labels.class_names import map_class_indices
from rawdet.labels.label_set import Record
from rawdet.utils.errors import RawError

SeededIndex = tuple[int, int]
"""A record's index, and the seed of its augmentations."""

Mapper = Callable[[Record], dict[str, Any]]

_SAMPLER_NAMES = ("TrainingSampler", "RepeatFactorTrainingSampler", "RandomSubsetTrainingSampler")


def load_training_records(cfg: CfgNode) -> list[Record]:
    """Return the records of `DATASETS.TRAIN`, with category ids that index `MODEL.CLASS_NAMES`."""
    records = []
    for name in cfg.DATASETS.TRAIN:
        try:
            dataset_records = get_detection_dataset_dicts(
                name, cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
            )
        except AssertionError as error:
            raise RawError(f"dataset {name!r} has no labeled object to train on") from error
        dataset_classes = MetadataCatalog.get(name).thing_classes
        class_indices = map_class_indices(dataset_classes, cfg.MODEL.CLASS_NAMES or dataset_classes)
        for record in dataset_records:
            annotations = [
                {**annotation, "category_id": class_indices[annotation["category_id"]]}
                for annotation in record["annotations"]
            ]
            records.append({**record, "annotations": annotations})
    return records


def derive_seed(*values: int) -> int:
    """Hash non-negative integers into one 32-bit seed."""
    return int(np.random.SeedSequence(values).generate_state(1)[0])


def seed_cpu_generators(seed: int) -> None:
    """Seed the global generators of Python and NumPy, and torch's CPU generator."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class ResumableDataLoader:
    """Yields this process's shard of an infinite sequence of batches, from any iteration.

    Detectron2's loader cannot skip batches without mapping every sample in them, and its
    augmentations depend on the worker that computes them.

    Args:
        cfg: A config, for `SEED`, `SOLVER.IMS_PER_BATCH` and the `DATALOADER` keys.
        records: The training records.
        mapper: The function that converts a record into a model input.

    Attributes:
        seed: The seed of the sample order and the augmentations.
        start_iter: The index of the first batch. Like `seed`, it is read at the first `next`.

    Raises:
        RawError: If the sampler is not supported, or the batch size is not a positive multiple of
            the number of processes.
    """

    def __init__(self, cfg: CfgNode, records: list[Record], mapper: Mapper) -> None:
        loader_cfg = cfg.DATALOADER
        sampler_name = loader_cfg.SAMPLER_TRAIN
        if sampler_name not in _SAMPLER_NAMES:
            raise RawError(
                f"DATALOADER.SAMPLER_TRAIN must be one of {', '.join(_SAMPLER_NAMES)}, "
                f"got {sampler_name!r}"
            )
        self._batch_size = cfg.SOLVER.IMS_PER_BATCH
        if self._batch_size < 1 or self._batch_size % comm.get_world_size():
            raise RawError(
                "SOLVER.IMS_PER_BATCH must be a positive multiple of the number of processes "
                f"({comm.get_world_size()}), got {self._batch_size}"
            )
        self.seed = cfg.SEED if cfg.SEED >= 0 else int(comm.shared_random_seed())
        self.start_iter = 0
        self._worker_count = loader_cfg.NUM_WORKERS
        self._pin_memory = cfg.MODEL.DEVICE.startswith("cuda")
        self._dataset = _SeededDataset(records, mapper)
        self._aspect_ratio_groups = [
            loader_cfg.ASPECT_RATIO_GROUPING and record.get("width", 0) > record.get("height", 0)
            for record in records
        ]
        self._repeat_factors = np.ones(len(records))
        self._subset_size = len(records)
        if sampler_name == "RepeatFactorTrainingSampler":
            self._repeat_factors *= compute_repeat_factors(cfg, records).numpy()
        if sampler_name == "RandomSubsetTrainingSampler":
            self._subset_size = max(1, int(len(records) * loader_cfg.RANDOM_SUBSET_RATIO))
        if cfg.INPUT.RAW.PATCH_SIZE:  # a patch surrounds one object, so sample once per object
            self._repeat_factors *= [max(1, len(record["annotations"])) for record in records]

    def __iter__(self) -> Iterator[list[dict[str, Any]]]:
        # This must be a generator: Detectron2 0.6 calls `iter` before it loads the checkpoint.
        batches = itertools.islice(self._generate_index_batches(), self.start_iter, None)
        shard = slice(comm.get_rank(), None, comm.get_world_size())
        yield from DataLoader(
            self._dataset,
            batch_sampler=(batch[shard] for batch in batches),
            num_workers=self._worker_count,
            collate_fn=list,
            pin_memory=self._pin_memory,
            generator=torch.Generator(),  # otherwise the loader advances the global generator
        )

    def _generate_index_batches(self) -> Iterator[list[SeededIndex]]:
        """Yield the batches of all processes together, from iteration 0."""
        rng = np.random.default_rng(self.seed)
        subset = rng.permutation(len(self._repeat_factors))[: self._subset_size]
        pending_batches: dict[bool, list[SeededIndex]] = {False: [], True: []}
        while True:
            # Stochastic rounding of the fractional repeat factors.
            repeat_counts = (self._repeat_factors[subset] + rng.random(len(subset))).astype(int)
            indices = rng.permutation(subset.repeat(repeat_counts)).tolist()
            seeds = rng.integers(0, 2**32, len(indices)).tolist()
            for index, seed in zip(indices, seeds, strict=True):
                group = self._aspect_ratio_groups[index]
                pending_batches[group].append((index, seed))
                if len(pending_batches[group]) == self._batch_size:
                    yield pending_batches[group]
                    pending_batches[group] = []


class _SeededDataset(Dataset[dict[str, Any]]):
    """Applies the mapper to a record, with the random generators seeded for that sample."""

    def __init__(self, records: list[Record], mapper: Mapper) -> None:
        self._records = DatasetFromList(records, copy=False)
        self._mapper = mapper

    def __getitem__(self, seeded_index: SeededIndex) -> dict[str, Any]:
        index, seed = seeded_index
        # Restore the states, so that the model's random numbers do not depend on NUM_WORKERS.
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        try:
            with torch.random.fork_rng(devices=[]):
                seed_cpu_generators(seed)
                return self._mapper(self._records[index])
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
