"""Reading complete dataset splits."""

from collections import Counter

import pytest

from rawdet.labels.dataset_source import get_pascalraw_sources


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "image_count", "box_counts"),
    [
        ("train", 2129, [2017, 358, 879]),
        ("val", 2130, [2060, 350, 886]),
        ("trainval", 4259, [4077, 708, 1765]),
    ],
)
def test_pascalraw_splits_have_published_counts(pascalraw_labels, split, image_count, box_counts):
    labels = get_pascalraw_sources(pascalraw_labels)[f"pascalraw_{split}"].read()
    counts = Counter(
        label["category_id"] for record in labels.records for label in record["annotations"]
    )
    assert (len(labels.records), [counts[i] for i in range(3)]) == (image_count, box_counts)
    assert (
        not labels.errors and len({record["file_name"] for record in labels.records}) == image_count
    )
