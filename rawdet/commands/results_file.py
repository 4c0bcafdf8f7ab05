"""Writing detections.json and detections.csv from a journal."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from rawdet.commands.batch.volumes import split_volume_key
from rawdet.commands.detection.pipeline import DetectOptions
from rawdet.commands.frame_journal import FRAME_TABLE, FrameJournal
from rawdet.commands.video_spool import VIDEO_TABLE, get_spooled_video_name
from rawdet.report.detections.csv_table import CSV_FILE_NAME, write_detections_csv
from rawdet.utils.hashing import compute_file_digest

RESULTS_FILE_NAME = "detections.json"
STREAM_TABLE = "streams"
"""The journal table whose keys name the JSON Lines logs of pipes."""

_RESULTS_DIGEST_TABLE = "results digests"


def list_results_file_names(options: DetectOptions) -> list[str]:
    """Return the names of the results files that `options` requests."""
    return [RESULTS_FILE_NAME, CSV_FILE_NAME] if options.write_csv else [RESULTS_FILE_NAME]


def write_results_files(frames: FrameJournal, options: DetectOptions) -> None:
    """Write detections.json, and detections.csv if it is requested or would be outdated."""
    _write_json_file(frames)
    if options.write_csv or frames.outputs.owns_file(CSV_FILE_NAME):
        with (
            frames.outputs.write_atomically(CSV_FILE_NAME) as temporary_path,
            (frames.outputs.directory / RESULTS_FILE_NAME).open() as results_file,
        ):
            entries = (json.loads(line.rstrip(",\n")) for line in results_file if line[0] == "{")
            write_detections_csv(temporary_path, entries, options.min_drawn_score)


def _write_json_file(frames: FrameJournal) -> None:
    """Write an entry for each frame in the journal: earlier files, pipes, then the input files.

    An existing file that came from another journal, or from none, is kept under another name.
    So is one with the entries of a pipe whose log has been deleted.
    """
    with frames.outputs.write_atomically(RESULTS_FILE_NAME) as temporary_path:
        with temporary_path.open("w") as results_file:
            results_file.write("[")
            for index, entry in enumerate(_iterate_entries(frames)):
                results_file.write(f"{',' if index else ''}\n{entry}")
            results_file.write("\n]\n")
        digest = compute_file_digest(temporary_path)
        if digest not in frames.journal.get_records(_RESULTS_DIGEST_TABLE):
            frames.journal.append(_RESULTS_DIGEST_TABLE, digest, digest)
        _back_up_other_results(frames)


def _iterate_entries(frames: FrameJournal) -> Iterator[str]:
    """Yield the JSON of each entry. Results are copied as text, since parsing them is slow."""
    records = frames.journal.get_records(FRAME_TABLE)
    input_paths = {identity.key: str(path) for path, identity in frames.identities.items()}

    @cache
    def find_video_name(name: str) -> str | None:
        video_record = frames.journal.get_records(VIDEO_TABLE).get(name)
        return frames.find_image_name(video_record) if video_record else None

    def format_entry(key: str) -> str:
        record = records[key]
        metadata = record.metadata
        real_path, volume = split_volume_key(key)
        path = input_paths.get(key)
        if path is None:  # a relative path may have been given in another working directory
            path = metadata["path"]
            path = path if frames.identifier.get_key(Path(path)) == real_path else real_path
        image = metadata["image"]
        video_name = image and get_spooled_video_name(image[0])
        picture = find_video_name(video_name) if video_name else frames.find_unchanged_file(image)
        fields = [f'"file": {json.dumps(path)}', frames.journal.read_result_json(record)[1:-1]]
        if volume > 1:
            fields.insert(1, f'"volume": {volume}')
        if picture:
            fields.append(f'"picture": {json.dumps(picture)}')
        return f"{{{', '.join(fields)}}}"

    yield from (format_entry(key) for key in records if key not in input_paths)
    for name in filter(frames.outputs.owns_log, frames.journal.get_records(STREAM_TABLE)):
        with (frames.outputs.directory / name).open(errors="replace") as log_file:
            # A kill or a full disk can truncate the last line.
            yield from (line[:-1] for line in log_file if line.endswith("}\n"))
    yield from (format_entry(key) for key in input_paths if key in records)


def _back_up_other_results(frames: FrameJournal) -> None:
    path = frames.outputs.directory / RESULTS_FILE_NAME
    if not path.is_file():
        return
    digest = compute_file_digest(path)
    log_names = frames.journal.get_records(STREAM_TABLE)
    missing_logs = [name for name in log_names if not frames.outputs.owns_log(name)]
    if digest in frames.journal.get_records(_RESULTS_DIGEST_TABLE) and not missing_logs:
        return
    backup_name = f"{path.stem}-{digest[:8]}{path.suffix}"
    with frames.outputs.write_atomically(backup_name) as temporary_path:
        shutil.copyfile(path, temporary_path)
    origin = "another model, other settings or rawdet 0.4 or earlier"
    for name in missing_logs:
        origin = f"a stream whose {name} is missing or changed"
        frames.journal.append(STREAM_TABLE, name, None)
    logging.getLogger(__name__).warning(
        f"{path}: had the results of {origin}; they are kept in {backup_name}"
    )
