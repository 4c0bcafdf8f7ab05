"""Time rawdet on a CPU against what a user would otherwise run, and print a Markdown table.

    python benchmarks/speed.py [--only TEXT ...] [--work DIR] [--runtime NAME] [--scaling]

`--scaling` instead times commands on a large input against the same command on a small one.
Run nothing else on the machine at the same time.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import cases
import inputs
from timing import Case, Comparison, prepare_work_directory, print_table, run_in_subprocess

STANDARD = "standard pipeline"


def list_speed_comparisons(work_directory: Path, runtime: str | None) -> list[Comparison]:
    """Write the input frames, and return the comparisons of rawdet with other tools."""
    small_frame = inputs.write_frame(work_directory, "1 MP")
    large_frame = inputs.write_frame(work_directory, "24 MP")
    dump = inputs.write_dump(work_directory, 1)
    dataset = inputs.write_dataset(work_directory, small_frame, 12)

    def make_onnx_case(file_name: str) -> Case:
        return cases.set_up_detection, large_frame, work_directory / file_name, runtime

    detr = (cases.set_up_standard_hub_detection, large_frame)
    rcnn = (cases.set_up_standard_rcnn_detection, large_frame, work_directory / "run")
    return [
        Comparison("DETR, 24 MP, PyTorch", STANDARD, detr, (cases.set_up_detection, large_frame)),
        Comparison("DETR, 24 MP, exported", STANDARD, detr, make_onnx_case("detr.onnx")),
        Comparison("DETR, 24 MP, `--int8`", STANDARD, detr, make_onnx_case("detr-int8.onnx")),
        Comparison(
            "DETR, a stream of 2 MP dumps, `--int8`",
            STANDARD,
            (cases.set_up_standard_live_detection, dump),
            (cases.set_up_live_detection, dump, work_directory / "detr-int8.onnx", runtime),
        ),
        Comparison("R50-FPN, 24 MP, exported", STANDARD, rcnn, make_onnx_case("rcnn.onnx")),
        Comparison("R50-FPN, 24 MP, `--int8`", STANDARD, rcnn, make_onnx_case("rcnn-int8.onnx")),
        Comparison(
            "`render`, 24 MP",
            "rawpy, OpenCV",
            (cases.set_up_standard_render, large_frame),
            (cases.set_up_render, large_frame),
        ),
        Comparison(
            "`eval`, 12 frames × 3 front-ends × 3 exposures",
            "its networks alone",
            None,
            (cases.set_up_evaluation, dataset),
        ),
    ]


def list_scaling_comparisons(work_directory: Path) -> list[Comparison]:
    """Write the input frames, and return the comparisons of large jobs with small ones."""
    small_frame = inputs.write_frame(work_directory, "1 MP")
    large_frame = inputs.write_frame(work_directory, "24 MP")

    def make_dump_case(command: str, frame_count: int, option: str) -> Case:
        return cases.set_up_command, command, inputs.write_dump(work_directory, frame_count), option

    def make_training_case(frame_count: int) -> Case:
        dataset = inputs.write_dataset(work_directory, small_frame, frame_count)
        return cases.set_up_first_training_step, dataset

    detect = (cases.set_up_command, "detect", large_frame, "--size", 320)
    return [
        Comparison(
            "`rawdet inspect`, a dump of 400 frames",
            "1 frame",
            make_dump_case("inspect", 1, "--guess"),
            make_dump_case("inspect", 400, "--guess"),
        ),
        Comparison(
            "`rawdet render --video`, 40 × 2 MP",
            "4 × 2 MP",
            make_dump_case("render", 4, "--video"),
            make_dump_case("render", 40, "--video"),
        ),
        Comparison(
            "`rawdet detect --format coco`, 24 MP",
            "`detect`",
            detect,
            (*detect, "--format", "coco"),
        ),
        Comparison(
            "`rawdet train`, one step, 4,000 frames",
            "12 frames",
            make_training_case(12),
            make_training_case(4000),
        ),
    ]


def main() -> None:
    """Parse the arguments, export the models that the selected rows need, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose title has this text")
    parser.add_argument("--runtime", choices=("onnxruntime", "openvino"))
    parser.add_argument("--scaling", action="store_true")
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    work_directory = prepare_work_directory(args.work)
    if args.scaling:
        rows = run_in_subprocess(list_scaling_comparisons, work_directory)
    else:
        rows = run_in_subprocess(list_speed_comparisons, work_directory, args.runtime)
    rows = [row for row in rows if any(text in row.title for text in args.only)]
    for model_name, export in (("DETR", inputs.export_detr), ("R50-FPN", inputs.export_rcnn)):
        if any(model_name in row.title for row in rows):
            run_in_subprocess(export, work_directory)
    print_table(rows)


if __name__ == "__main__":
    main()
