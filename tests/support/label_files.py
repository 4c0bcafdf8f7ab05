"""Write and read small datasets for the tests of `rawdet.labels`."""

import json

from rawdet.labels.label_set import raise_if_errors
from rawdet.labels.splits import find_evaluation_split
from tests.support.helpers import (
    make_coco_labels,
)
from tests.support.tool_exports import (
    write_text_file,
)


def create_empty_files(root, names):
    for name in names:
        write_text_file(root / name, "")


def write_coco_image_list(path, image_names):
    """Write a COCO file that lists `image_names` and has no boxes, and return its path."""
    content = make_coco_labels([(name, 60, 40) for name in image_names], [])
    write_text_file(path, json.dumps(content))
    return path


def read_valid_labels(path):
    """Read the evaluation split of the dataset at `path`, and raise its first error, if any."""
    labels = find_evaluation_split(str(path)).read()
    raise_if_errors(labels.errors + labels.missing_file_errors)
    return labels
