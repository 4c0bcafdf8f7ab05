"""Train each front-end with D-FINE-N frozen; evaluate in even light, low light and shade.

    python benchmarks/frontends.py PHOTOS_DIR WORK_DIR [KEY VALUE ...]
        [--frontends NAME ...] [--seeds SEED ...] [--jobs 2]

PHOTOS_DIR holds images/, train.json and val.json. This runs `rawdet simulate` and then
`rawdet compare`, which resumes if interrupted and uses a GPU if there is one. It then prints each
run's mean loss in each fifth of training, and its scalar parameters at the end of each fifth, to
show whether it converged.

D-FINE-N needs a 640-pixel input, so its frames are 2×2 grids of photos. Each photo then has 320
pixels, and costs a quarter of a forward pass. To use a local copy of the detector, pass
`MODEL.WEIGHTS DIRECTORY`.
"""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from accuracy_common import build_argument_parser, run_cli, simulate_splits
from photo_grids import write_photo_grids

from rawdet.d2.runs.logs import FRONTEND_SCALAR_PREFIX, read_metrics

# The config overrides of each front-end. The learning rates were chosen on the training photos.
FRONTEND_OVERRIDES = {
    "rgb": (),
    "identity": (),
    "gamma": ("SOLVER.BASE_LR=0.03",),
    # From the paper's μ = σ = 1, this schedule needs a learning rate at which σ overshoots 0.
    "erf": ("mu=0", "sigma=0.5", "SOLVER.BASE_LR=0.015"),
    "yeo_johnson": ("SOLVER.BASE_LR=0.02",),
    "adaptive": ("SOLVER.BASE_LR=0.001",),
    "ram": ("SOLVER.BASE_LR=0.0005", "MODEL.FRONTEND.FIT_STEPS=400"),
    "simrod": ("SOLVER.BASE_LR=0.002",),
}
_INTERVAL_COUNT = 5


def simulate_dataset(photos_directory: Path, work_directory: Path) -> Path:
    """Simulate the grids of both splits of the photos, and return the dataset's directory."""
    for split in ("train", "val"):
        write_photo_grids(photos_directory, work_directory / "grids", split)
    return simulate_splits(work_directory / "grids", work_directory / "datasets" / "grids")


def print_convergence(run_directory: Path) -> None:
    """Print the mean loss in each fifth of training, and the last parameter values in each."""
    for key, values_by_step in read_metrics(run_directory).items():
        values = list(values_by_step.values())
        intervals = np.array_split(values, min(len(values), _INTERVAL_COUNT))
        if key == "total_loss":
            summary = [interval.mean() for interval in intervals]
        elif key.startswith(FRONTEND_SCALAR_PREFIX):
            summary = [interval[-1] for interval in intervals]
        else:
            continue
        label = f"{run_directory.parent.name}, {run_directory.name}, {key}:"
        print(label, *(f"{value:.3f}" for value in summary))


if __name__ == "__main__":
    parser = build_argument_parser(__doc__)
    parser.add_argument(
        "--frontends", nargs="+", choices=FRONTEND_OVERRIDES, default=list(FRONTEND_OVERRIDES)
    )
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    parser.add_argument("--jobs", default="2")
    args, overrides = parser.parse_known_args()
    dataset = simulate_dataset(args.photos_directory, args.work_directory)
    os.environ["DETECTRON2_DATASETS"] = str(dataset.parent)
    report_directory = args.work_directory / "report"
    experiments = [",".join((name, *FRONTEND_OVERRIDES[name])) for name in args.frontends]
    run_cli(
        *("compare", "--configs", "frozen_dfine", "--frontends", *experiments),
        *("--seeds", *args.seeds, "--ev", "0", "-7", "shade"),
        *("--focus", "person", "--jobs", args.jobs, "--output", report_directory),
        *("DATASETS.TRAIN", f"{dataset.name}_train", "DATASETS.TEST", f"{dataset.name}_val"),
        *overrides,
    )
    for run_directory in sorted(report_directory.glob("*/seed*")):
        print_convergence(run_directory)
