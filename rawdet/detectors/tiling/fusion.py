"""Fusion of the detections of overlapping tiles, across the levels of a pyramid.

This is a weighted box fusion in which an object's score is averaged over
only those tiles that show all of it, at a size that the network can detect.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rawdet.detectors.base import InferenceOutput
from rawdet.raw.frame import Box
from rawdet.utils.boxes import compute_pairwise_iou

_MATCH_IOU = 0.6
_EDGE_MARGIN = 4.0  # in tile pixels; a box that is nearer to a tile's inner edge is truncated
# A tile's weight rises from 0 to 1 between these object sizes, in tile pixels.
_MIN_OBJECT_SIZE = 20.0
_RELIABLE_OBJECT_SIZE = 128.0
_MIN_FINEST_WEIGHT = 0.1  # no other level can replace the finest one
_MIN_WEIGHT = 1e-3  # keeps a small object that every finer tile truncates
_MIN_SCORE_RATIO = 0.05  # a box whose score the other tiles reduce below this fraction is dropped


class TileDetections(NamedTuple):
    """The detections of one tile.

    Attributes:
        window: the box that the tile covers, in sensor coordinates.
        factor: the number of sensor pixels along one tile pixel.
        output: the detections, with boxes in sensor coordinates.
    """

    window: Box
    factor: float
    output: InferenceOutput


def fuse_tile_detections(tiles: Sequence[TileDetections], frame_box: Box) -> InferenceOutput:
    """Return one box for each object that at least one tile shows in full.

    Two boxes of one tile are never fused, since the network has already told them apart.

    Args:
        tiles: at least one tile, of any levels.
        frame_box: the full frame. A box may touch its edges.
    """
    factors = np.array([tile.factor for tile in tiles])
    is_finest = factors == factors.min()
    interiors = _compute_interiors(np.array([tile.window for tile in tiles]), factors, frame_box)
    tile_indices = np.repeat(np.arange(len(tiles)), [len(tile.output.scores) for tile in tiles])
    boxes = np.concatenate([tile.output.boxes for tile in tiles]).astype(np.float64)
    scores = np.concatenate([tile.output.scores for tile in tiles])
    classes = np.concatenate([tile.output.classes for tile in tiles])
    weights = _compute_weights(boxes, factors[tile_indices], is_finest[tile_indices])
    is_valid = _is_inside(boxes, interiors[tile_indices]) & (scores > 0)
    boxes, scores, classes, weights, tile_indices = (
        array[is_valid] for array in (boxes, scores, classes, weights, tile_indices)
    )

    votes = weights * scores
    matches = _find_matches(boxes, classes, tile_indices, interiors)
    seed_indices, cluster_indices = np.unique(
        _assign_seeds(votes, tile_indices, matches), return_inverse=True
    )

    def sum_clusters(values: np.ndarray) -> np.ndarray:
        return np.bincount(cluster_indices, values, len(seed_indices)).astype(np.float64)

    box_weights = votes**2
    fused_boxes = np.stack([sum_clusters(box_weights * edge) for edge in boxes.T], 1)
    fused_boxes /= sum_clusters(box_weights)[:, None]
    weight_sums = sum_clusters(weights)
    # A tile that shows an object and does not detect it contributes a score of 0.
    for tile_index, interior in enumerate(interiors):
        is_missed = _is_inside(fused_boxes, interior)
        is_missed[cluster_indices[tile_indices == tile_index]] = False
        weight_sums[is_missed] += _compute_weights(
            fused_boxes[is_missed], factors[tile_index], is_finest[tile_index]
        )
    fused_scores = sum_clusters(votes) / weight_sums
    keep_mask = fused_scores >= _MIN_SCORE_RATIO * scores[seed_indices]
    return InferenceOutput(
        fused_boxes[keep_mask],
        fused_scores[keep_mask].astype(np.float32),
        classes[seed_indices[keep_mask]],
    )


def _compute_interiors(windows: np.ndarray, factors: np.ndarray, frame_box: Box) -> np.ndarray:
    """Return the (T, 4) boxes in which an object is not truncated by the (T, 4) `windows`."""
    inward = np.array([1, 1, -1, -1])
    margins = _EDGE_MARGIN * factors[:, None]
    is_frame_edge = (windows - frame_box) * inward < margins
    return windows + inward * np.where(is_frame_edge, -np.inf, margins)


def _is_inside(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    return np.all((boxes[:, :2] >= regions[..., :2]) & (boxes[:, 2:] <= regions[..., 2:]), axis=1)


def _intersects(boxes: np.ndarray, region: np.ndarray) -> np.ndarray:
    return np.all((boxes[:, :2] < region[2:]) & (boxes[:, 2:] > region[:2]), axis=1)


def _compute_weights(boxes: np.ndarray, factors: np.ndarray, is_finest: np.ndarray) -> np.ndarray:
    """Return the (N,) reliability, from 0 to 1, of tiles with `factors` for objects in `boxes`."""
    sizes = np.sqrt((boxes[:, 2:] - boxes[:, :2]).clip(min=0).prod(1)) / factors
    weights = np.interp(sizes, (_MIN_OBJECT_SIZE, _RELIABLE_OBJECT_SIZE), (0, 1))
    return np.maximum(weights, np.where(is_finest, _MIN_FINEST_WEIGHT, _MIN_WEIGHT))


def _find_matches(
    boxes: np.ndarray, classes: np.ndarray, tile_indices: np.ndarray, interiors: np.ndarray
) -> dict[int, list[tuple[float, int]]]:
    """Return the (IoU, index) of each box's same-class matches in other tiles.

    Only overlapping tiles are compared, so time and memory are linear in the number of tiles.
    `tile_indices` must be sorted.
    """
    tile_rows = np.split(
        np.arange(len(boxes)), np.searchsorted(tile_indices, np.arange(1, len(interiors)))
    )
    matches = defaultdict(list)
    for tile_index, rows in enumerate(tile_rows):
        for other_index in np.flatnonzero(
            _intersects(interiors[:tile_index], interiors[tile_index])
        ):
            other_rows = tile_rows[other_index]
            first = rows[_intersects(boxes[rows], interiors[other_index])]
            second = other_rows[_intersects(boxes[other_rows], interiors[tile_index])]
            iou = compute_pairwise_iou(boxes[first], boxes[second])
            is_match = (iou >= _MATCH_IOU) & (classes[first, None] == classes[second])
            for row, column in np.argwhere(is_match):
                matches[int(first[row])].append((iou[row, column], int(second[column])))
                matches[int(second[column])].append((iou[row, column], int(first[row])))
    return matches


def _assign_seeds(
    votes: np.ndarray, tile_indices: np.ndarray, matches: dict[int, list[tuple[float, int]]]
) -> np.ndarray:
    """Cluster the boxes greedily, and return the (N,) index of each box's cluster seed."""
    seeds = np.full(len(votes), -1)
    for seed in np.argsort(-votes, kind="stable").tolist():
        if seeds[seed] >= 0:
            continue
        seeds[seed] = seed
        used_tiles = set()
        ranked_matches = sorted(matches.get(seed, ()), key=lambda pair: -pair[0] * votes[pair[1]])
        for _, index in ranked_matches:
            if seeds[index] < 0 and tile_indices[index] not in used_tiles:
                seeds[index] = seed
                used_tiles.add(tile_indices[index])
    return seeds
