"""Finding the checkpoints of a run directory, without importing Detectron2."""

from __future__ import annotations

import os
from pathlib import Path

from rawdet.utils.errors import RawError
from rawdet.utils.file_io import read_text

CONFIG_FILE_NAME = "config.yaml"
# Not model_best.pth, which Detectron2's `BestCheckpointer` may have written to a stored run.
BEST_CHECKPOINT_NAME = "model_selected.pth"
FINAL_CHECKPOINT_NAME = "model_final.pth"
RECENT_CHECKPOINT_NAME = "model_recent.pth"
LAST_CHECKPOINT_FILE_NAME = "last_checkpoint"


def find_inference_checkpoint(run_directory: Path) -> Path | None:
    """Return the checkpoint that training selected, else the latest, else None.

    Raises:
        RawError: as `find_latest_checkpoint` does.
    """
    best_path = _find_first_file([run_directory / BEST_CHECKPOINT_NAME])
    return best_path or find_latest_checkpoint(run_directory)


def find_latest_checkpoint(run_directory: Path) -> Path | None:
    """Return the path of a run's latest checkpoint, or None if it has none.

    The candidates are, in order: the file that `last_checkpoint` names, model_final.pth,
    model_recent.pth, and the numbered checkpoints from the highest down.

    Raises:
        RawError: if `last_checkpoint` points outside the directory, or if a candidate is a broken
            symbolic link.
    """
    candidates = []
    pointer_path = run_directory / LAST_CHECKPOINT_FILE_NAME
    if pointer_path.is_file():
        name = read_text(pointer_path).strip()
        relative_path = _get_contained_path(run_directory, name)
        if relative_path is None:
            raise RawError(
                f"{pointer_path}: {name!r:.200} points outside the run directory; "
                "copy the checkpoint into the directory, and write only its file name there"
            )
        candidates.append(run_directory / relative_path)
    candidates += [run_directory / FINAL_CHECKPOINT_NAME, run_directory / RECENT_CHECKPOINT_NAME]
    candidates += sorted(run_directory.glob("model_[0-9]*.pth"), reverse=True)
    return _find_first_file(candidates)


def _find_first_file(candidates: list[Path]) -> Path | None:
    for path in candidates:
        if os.path.isfile(path):
            return path
        if os.path.islink(path):  # do not silently fall back to an older checkpoint
            raise RawError(f"{path}: is a broken symbolic link; restore its target")
    return None


def _get_contained_path(directory: Path, name: str) -> Path | None:
    """Return `name` relative to `directory`, or None if it is outside.

    Symbolic links in `name` are not resolved, because DVC and git-annex link to external files.
    """
    if "\0" in name:
        return None
    for root in (os.path.abspath(directory), os.path.realpath(directory)):
        path = Path(os.path.normpath(Path(root, name)))
        if path.is_relative_to(root):
            return path.relative_to(root)
    return None
