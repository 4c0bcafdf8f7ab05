"""Measure temporal merging on PETS 2009 S2.L1 as simulated RAW, beside conventional pipelines.

python benchmarks/night_video.py accuracy VIDEO_DIR WORK_DIR MODEL...
python benchmarks/night_video.py tune VIDEO_DIR WORK_DIR MODEL
python benchmarks/night_video.py speed VIDEO_DIR WORK_DIR MODEL

VIDEO_DIR holds pets09_s2l1.avi and pets09_s2l1_gt.txt. `tune` compares the settings of the
baselines on training frames. hqdn3d requires `ffmpeg` on the PATH.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import xxhash
from accuracy_common import format_samples
from video_baselines import run_hqdn3d, run_tone_mapped_isp

from rawdet import Detector, RawFrame, load_detector
from rawdet.detectors.base import PreprocessedFrame
from rawdet.evaluation.average_precision import BootstrapAP
from rawdet.evaluation.matching import GroundTruth, match_detections
from rawdet.evaluation.sequences import FrameSequence, assign_bootstrap_blocks
from rawdet.labels.formats.mot import read_mot
from rawdet.simulation.camera import CAMERA_PRESETS
from rawdet.simulation.video import read_video_frames
from rawdet.utils.journal import Journal, decode_arrays, encode_arrays

VIDEO_NAME = "pets09_s2l1.avi"
LABEL_NAME = "pets09_s2l1_gt.txt"
HEIGHT = 576
WIDTH = 768
FIRST_VALIDATION_FRAME = 401
TRAINING_FRAMES = range(121, 301)
SCORED_STRIDE = 9  # every frame is processed, but the network runs on these only
PAN_WIDTH = 576
PAN_SPEED = 24  # in pixels per frame

HQDN3D_CANDIDATES = [
    "isp,30:60:15:45",
    "isp,80:160:1:60",
    "isp,80:160:30:90",
    "isp,160:250:15:90",
    "libraw,80:160:30:90",
]
# The best settings by `tune`.
HQDN3D_INPUT = "isp"
HQDN3D_STRENGTHS = "160:250:15:90"
BLUR_SIGMA = 1.0

ROW_TITLES = {
    "libraw": "LibRaw",
    "isp": "Tone-mapped ISP",
    "hqdn3d": "Tone-mapped ISP, hqdn3d",
    "single": "`adaptive`",
    "blur": "`adaptive`, Gaussian blur",
    "merge": "Merge, `adaptive`",
}


class Condition(NamedTuple):
    """An exposure, the step between the frames that are captured, and whether the camera pans."""

    ev: float
    step: int = 1
    is_panning: bool = False


CONDITIONS = {
    "dark9": Condition(-9),
    "dark7": Condition(-7),
    "dark4": Condition(-4),
    "day": Condition(0),
    "third": Condition(-9, step=3),
    "pan": Condition(-9, is_panning=True),
}


def capture_frame(image: np.ndarray, ev: float, number: int) -> RawFrame:
    """Simulate frame `number` of a sequence with the `ideal` camera."""
    rng, sequence_rng = map(np.random.default_rng, (number, 0))
    return CAMERA_PRESETS["ideal"].capture_frame(image, ev, rng, None, sequence_rng)


class Clip:
    """The simulated frames of one condition, and the labels of the frames that are scored."""

    def __init__(self, directory: Path, condition: Condition, numbers: range) -> None:
        self._directory = directory
        self._condition = condition
        self._numbers = numbers[:: condition.step]
        scored_numbers = numbers[::SCORED_STRIDE]
        self.scored_indices = [self._numbers.index(number) for number in scored_numbers]
        records = read_mot(directory / LABEL_NAME, "", HEIGHT, WIDTH, scored_numbers).records
        self.ground_truth = [self._crop_labels(record) for record in records]
        record_indices: list[int | None] = [None] * len(numbers)
        record_indices[::SCORED_STRIDE] = range(len(records))
        sequence = FrameSequence("", [Path()] * len(numbers), record_indices)
        self.blocks = assign_bootstrap_blocks(len(records), [sequence])

    @cached_property
    def frames(self) -> list[RawFrame]:
        """Every captured frame."""
        images = itertools.islice(
            read_video_frames(self._directory / VIDEO_NAME), self._numbers[-1]
        )
        return [
            capture_frame(image[:, slice(*self._get_columns(number))], self._condition.ev, number)
            for number, image in enumerate(images, 1)
            if number in self._numbers
        ]

    def _get_columns(self, number: int) -> tuple[int, int]:
        if not self._condition.is_panning:
            return 0, WIDTH
        travel = WIDTH - PAN_WIDTH
        left = abs(number * PAN_SPEED % (2 * travel) - travel)
        return left, left + PAN_WIDTH

    def _crop_labels(self, record: dict[str, Any]) -> GroundTruth:
        """Return the labels in the visible columns. A box that is half outside is ignored."""
        left, right = self._get_columns(record["image_id"])
        boxes = np.reshape([label["bbox"] for label in record["annotations"]], (-1, 4))
        widths = boxes[:, 2] - boxes[:, 0]
        boxes[:, ::2] = boxes[:, ::2].clip(left, right) - left
        is_ignored = np.array([label["iscrowd"] for label in record["annotations"]], bool)
        is_ignored |= boxes[:, 2] - boxes[:, 0] < widths / 2
        return GroundTruth(boxes, np.zeros(len(boxes), int), is_ignored)


class Experiment:
    """One model on one clip. Detections are cached by the content of the network's input."""

    def __init__(self, detector: Detector, clip: Clip, work_directory: Path) -> None:
        self._detector = detector
        self._rgb_detector = detector.with_frontend("rgb")
        self._clip = clip
        self._work_directory = work_directory
        self._plan = detector.preprocess(clip.frames[0]).resample_plan

    def render_row(self, row: str) -> Sequence[np.ndarray]:
        """Return the network's input for each scored frame, by a key of `ROW_TITLES`."""
        if row == "merge":
            return self._render_adaptive(temporal_merge=True)
        if row in ("single", "blur"):
            return self.render_blurred(BLUR_SIGMA) if row == "blur" else self._single_images
        if row == "hqdn3d":
            return self.render_denoised(HQDN3D_INPUT, HQDN3D_STRENGTHS)
        return [self._run_isp(row, self._clip.frames[i]) for i in self._clip.scored_indices]

    def render_blurred(self, sigma: float) -> list[np.ndarray]:
        """Return the scored frames through single-frame `adaptive` and a Gaussian filter."""
        return [cv2.GaussianBlur(image, (0, 0), sigma) for image in self._single_images]

    def render_denoised(self, isp_row: str, strengths: str) -> list[np.ndarray]:
        """Return the scored frames through an ISP and hqdn3d."""
        images = (self._run_isp(isp_row, frame) for frame in self._clip.frames)
        return list(run_hqdn3d(images, self._plan.shape, strengths, self._clip.scored_indices))

    def score_images(self, images: Sequence[np.ndarray]) -> BootstrapAP:
        """Return the person AP of the network on a result of a `render_*` method."""
        person_index = self._detector.class_names.index("person")
        matches = []
        fingerprint = self._rgb_detector.compute_result_fingerprint()
        with Journal(self._work_directory, "night video", fingerprint) as journal:
            for image, ground_truth in zip(images, self._clip.ground_truth, strict=True):
                key = xxhash.xxh3_128_hexdigest(image.tobytes())
                if not (record := journal.find_record("frames", key, fingerprint)):
                    (result,) = self._rgb_detector.predict([PreprocessedFrame(self._plan, image)])
                    people = result[result.classes == person_index]
                    text = encode_arrays({"boxes": people.boxes, "scores": people.scores})
                    journal.append("frames", key, fingerprint, text)
                    record = journal.get_records("frames")[key]
                arrays = decode_arrays(journal.read_result(record))
                classes = np.zeros(len(arrays["scores"]), int)
                matches.append(
                    match_detections(ground_truth, arrays["boxes"], arrays["scores"], classes)
                )
        return BootstrapAP(matches, 1, block_indices=self._clip.blocks)

    @cached_property
    def _single_images(self) -> list[np.ndarray]:
        return self._render_adaptive(temporal_merge=False)

    def _render_adaptive(self, temporal_merge: bool) -> list[np.ndarray]:
        detector = copy.copy(self._detector)
        detector.temporal_merge = temporal_merge
        state: dict[str, Any] = {}
        images = []
        for index, raw_frame in enumerate(self._clip.frames):
            frame = replace(detector.preprocess(raw_frame), temporal_state=state)
            if index in self._clip.scored_indices:
                images.append(detector.render_network_input(detector.merge_frame(frame)).pixels)
            else:
                detector.advance_temporal_state(frame)
        return images

    def _run_isp(self, row: str, frame: RawFrame) -> np.ndarray:
        if row == "isp":
            return run_tone_mapped_isp(frame, self._plan.shape)
        return np.asarray(self._rgb_detector.preprocess(frame).rgb_image)


def print_accuracy(args: argparse.Namespace) -> None:
    """Score the requested rows, and print each saved row's AP and the merge's paired lead."""
    detectors = {Path(model).stem: load_detector(model) for model in args.models}
    print("| Condition | Model | Pipeline | AP | Lead of the merge |\n|---|---|---|--:|--:|")
    for name in args.conditions:
        numbers = range(FIRST_VALIDATION_FRAME, args.last_frame + 1)
        clip = Clip(args.video_directory, CONDITIONS[name], numbers)
        for model_name, detector in detectors.items():
            experiment = Experiment(detector, clip, args.work_directory)
            directory = args.work_directory / "samples" / model_name / f"{name}-{args.last_frame}"
            directory.mkdir(parents=True, exist_ok=True)
            for row in args.rows:
                scores = experiment.score_images(experiment.render_row(row))
                np.save(directory / f"{row}.npy", scores.compute_bootstrap_samples("AP"))
            samples = {path.stem: np.load(path) for path in directory.glob("*.npy")}
            for row in filter(samples.__contains__, ROW_TITLES):
                lead = ""
                if row != "merge" and "merge" in samples:
                    lead = format_samples(samples["merge"] - samples[row], signed=True)
                cells = [name, model_name, ROW_TITLES[row], format_samples(samples[row]), lead]
                print(f"| {' | '.join(cells)} |", flush=True)


def print_tuning(args: argparse.Namespace) -> None:
    """Print the AP of each setting of the baselines, at −9 EV."""
    clip = Clip(args.video_directory, CONDITIONS["dark9"], TRAINING_FRAMES)
    experiment = Experiment(load_detector(args.models[0]), clip, args.work_directory)

    def print_score(title: str, images: Sequence[np.ndarray]) -> None:
        print(
            f"{title}: {experiment.score_images(images).compute_estimate('AP').value:.1f}",
            flush=True,
        )

    for setting in args.hqdn3d:
        print_score(f"hqdn3d {setting}", experiment.render_denoised(*setting.split(",")))
    for sigma in args.blur:
        print_score(f"blur {sigma}", experiment.render_blurred(sigma))


def print_speed(args: argparse.Namespace) -> None:
    """Print the frame rate of a 1080p night stream, relative to OpenCV's route by day."""
    detector: Any = load_detector(args.models[0])
    single_detector = copy.copy(detector)
    single_detector.temporal_merge = False
    video = itertools.islice(read_video_frames(args.video_directory / VIDEO_NAME), 8)
    images = [cv2.resize(image, (1920, 1080)) for image in video]
    day_frames, night_frames = (
        [capture_frame(image, ev, number) for number, image in enumerate(images)] for ev in (0, -9)
    )
    size = detector.preprocess(day_frames[0]).resample_plan.shape[::-1]
    levels = (np.arange(4096) - day_frames[0].black[0]) / (4095 - day_frames[0].black[0])
    gamma_table = (255 * levels.clip(0, 1) ** (1 / 2.2)).astype(np.uint8)

    def play_frames(frames: list[RawFrame]) -> Iterator[RawFrame]:
        return itertools.cycle(frames + frames[-2:0:-1])

    def run_opencv(frame: RawFrame) -> object:
        image = cv2.cvtColor(gamma_table.take(frame.mosaic), cv2.COLOR_BayerRGGB2RGB)
        return detector.detect_rgb_image(cv2.resize(image, size, interpolation=cv2.INTER_AREA))

    routes = {
        "OpenCV by day": map(run_opencv, play_frames(day_frames)),
        "rawdet by day": detector.stream(play_frames(day_frames), sequence=True),
        "rawdet at −9 EV, --no-merge": single_detector.stream(
            play_frames(night_frames), sequence=True
        ),
        "rawdet at −9 EV": detector.stream(play_frames(night_frames), sequence=True),
    }
    durations: dict[str, list[float]] = {name: [] for name in routes}
    for _ in range(args.repeats):
        for name, results in routes.items():
            next(results)  # the worker threads of the previous route are still spinning
            start = time.perf_counter()
            next(results)
            durations[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(values) for name, values in durations.items()}
    print("| 1080p stream | Time per frame | Relative frame rate |\n|---|--:|--:|")
    for name, seconds in medians.items():
        print(f"| {name} | {1000 * seconds:.0f} ms | {medians['OpenCV by day'] / seconds:.2f}× |")


def main() -> None:
    """Parse the arguments and run one mode."""
    modes = {"accuracy": print_accuracy, "tune": print_tuning, "speed": print_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("video_directory", type=Path, metavar="VIDEO_DIR")
    parser.add_argument("work_directory", type=Path, metavar="WORK_DIR")
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    parser.add_argument("--last-frame", type=int, default=795)
    parser.add_argument("--rows", nargs="*", choices=ROW_TITLES, default=list(ROW_TITLES))
    parser.add_argument("--hqdn3d", nargs="*", metavar="ISP,STRENGTHS", default=HQDN3D_CANDIDATES)
    parser.add_argument("--blur", nargs="*", type=float, default=[1.0, 1.4])
    parser.add_argument("--repeats", type=int, default=15, help="timed frames of each route")
    args = parser.parse_args()
    args.work_directory.mkdir(parents=True, exist_ok=True)
    modes[args.mode](args)


if __name__ == "__main__":
    main()
