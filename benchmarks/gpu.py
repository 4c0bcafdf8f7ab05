"""Time rawdet on a GPU against what a user would otherwise run, and print a Markdown table.

    python benchmarks/gpu.py [--only TEXT ...] [--work DIR] [--batch N] [--trial]

It downloads nothing: the weights are random, and the frames are simulated. `--trial` uses tiny
models and also runs on a CPU. It only tests the script, and its timings are meaningless.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import cases
import inputs
import torch
from timing import Comparison, prepare_work_directory, print_table, run_in_subprocess

AMP_OVERRIDES = ("SOLVER.AMP.ENABLED", True)
TRIAL_OVERRIDES = tuple(
    "SOLVER.IMS_PER_BATCH 1 DATALOADER.NUM_WORKERS 1 MODEL.RESNETS.WIDTH_PER_GROUP 2 "
    "MODEL.RESNETS.RES2_OUT_CHANNELS 4 MODEL.RESNETS.STEM_OUT_CHANNELS 2 MODEL.FPN.OUT_CHANNELS 2 "
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 8 MODEL.RPN.PRE_NMS_TOPK_TRAIN 8".split()
)


def list_comparisons(work_directory: Path, is_trial: bool, batch_size: int) -> list[Comparison]:
    """Write the input frames and a random DETR, and return the table's comparisons."""
    small_frame = inputs.write_frame(work_directory, "1 MP")
    large_frame = small_frame if is_trial else inputs.write_frame(work_directory, "24 MP")
    dataset = inputs.write_dataset(work_directory, large_frame, 2 if is_trial else 32)
    model = inputs.write_random_detr(work_directory, is_trial)
    dump = inputs.write_dump(work_directory, 1)

    overrides = ("DATALOADER.NUM_WORKERS", 8, "SOLVER.IMS_PER_BATCH", batch_size)
    if is_trial:
        overrides = TRIAL_OVERRIDES
    jpeg_step = (cases.set_up_training_step, dataset, small_frame.with_suffix(".jpg"), *overrides)
    raw_step = (cases.set_up_training_step, dataset, None, *overrides)
    title = f"Training step, `raw_yj`, batch {batch_size}"
    comparisons = [
        Comparison(
            "DETR, bfloat16, 32 × 24 MP",
            "standard pipeline, float32, as many decoders",
            (cases.set_up_standard_batch_detection, dataset / "raw", model),
            (cases.set_up_batch_detection, dataset / "raw", model),
        ),
        Comparison(
            "DETR, bfloat16, one 2 MP dump, live",
            "standard pipeline, float32",
            (cases.set_up_standard_live_detection, dump, model),
            (cases.set_up_live_detection, dump, model),
        ),
        Comparison(f"{title}, float32", "Detectron2 on JPEG, float32", jpeg_step, raw_step),
    ]
    if torch.cuda.is_available():  # Detectron2's AMPTrainer requires CUDA
        baseline = ("Detectron2 on JPEG, AMP", (*jpeg_step, *AMP_OVERRIDES))
        amp_step = (*raw_step, *AMP_OVERRIDES)
        comparisons += [
            Comparison(f"{title}, AMP", *baseline, amp_step),
            Comparison(f"{title}, AMP, compiled", *baseline, (*amp_step, "MODEL.COMPILE", True)),
        ]
    return comparisons


def main() -> None:
    """Parse the arguments, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose title has this text")
    parser.add_argument("--trial", action="store_true")
    parser.add_argument("--batch", type=int, default=16, help="lower it on a GPU under 40 GB")
    args = parser.parse_args()
    if not (args.trial or torch.cuda.is_available()):
        parser.error("no CUDA device is available; use --trial, or benchmarks/speed.py")
    work_directory = prepare_work_directory(args.work)
    rows = run_in_subprocess(list_comparisons, work_directory, args.trial, args.batch)
    print_table(row for row in rows if any(text in row.title for text in args.only))


if __name__ == "__main__":
    main()
