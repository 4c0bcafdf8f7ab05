#!/usr/bin/env python
"""Train the tone network and the denoiser of `adaptive` on photos, as simulated RAW.

    tools/train_adaptive.py photos/train.json --images photos/images --output weights

The stages, in order:
    pixels        the denoiser, from random weights, on the pixel error
    features      the denoiser, on the feature distance in DETR and ResNet-18
    illumination  the tone network, from random weights, on the simulated illumination
    low-light     the denoiser, on the pixel error, down to 6 photons and on merged frames
    joint         both, on the feature distance to the evenly lit, noise-free image

Each stage writes both networks to OUTPUT/STAGE/. Copy the last stage's files to
rawdet/frontends/adaptive/, and run tools/generate_adaptive_graphs.py. The labels are not used.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import cast

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a bare checkout runs

import cv2
import numpy as np
import torch
from adaptive_training.illumination_stage import IlluminationTask
from adaptive_training.losses import FeatureLoss
from adaptive_training.optimization import initialize_weights, train_networks
from adaptive_training.pretraining_stages import pretrain_denoiser
from adaptive_training.rendering_stages import RenderingTask
from safetensors.torch import load_file, save
from torch import Tensor, nn

from rawdet.frontends.adaptive.learned_denoiser import DENOISER_LAYER_SHAPES, DENOISER_WEIGHTS_PATH
from rawdet.frontends.adaptive.model import AdaptiveFrontend
from rawdet.frontends.adaptive.tone_network import TONE_LAYER_SHAPES, TONE_WEIGHTS_PATH, ToneNetwork
from rawdet.labels.formats.coco import read_coco
from rawdet.utils.output_directory import OutputDirectory

STEP_COUNTS = {
    "pixels": 1500,
    "features": 5000,
    "illumination": 4750,
    "low-light": 750,
    "joint": 1550,
}
"""The stages in order, with their default lengths."""

_ILLUMINATION_WEIGHT = 4.0

load_feature_loss = cache(FeatureLoss)


def get_networks(frontend: AdaptiveFrontend) -> dict[str, nn.Module]:
    """Return the two networks of `frontend` by the name of their weights file."""
    return {
        DENOISER_WEIGHTS_PATH.name: frontend.learned_denoiser,
        TONE_WEIGHTS_PATH.name: frontend.get_submodule("tone.network"),
    }


def write_weights(frontend: AdaptiveFrontend, directory: OutputDirectory, stage: str) -> None:
    """Write both networks of `frontend` in float16 to the subdirectory `stage`."""
    for file_name, network in get_networks(frontend).items():
        weights = {name: x.detach().half() for name, x in network.named_buffers() if x.ndim}
        directory.write_bytes(f"{stage}/{file_name}", save(weights))


def run_stage(
    stage: str,
    step_count: int,
    frontend: AdaptiveFrontend,
    photos: Sequence[np.ndarray],
    save_weights: Callable[[], None],
) -> None:
    """Train `frontend` in place for one stage of `STEP_COUNTS`, and call `save_weights`."""
    torch.manual_seed(0)
    rng = np.random.default_rng(list(STEP_COUNTS).index(stage))
    denoiser, tone_network = get_networks(frontend).values()
    assert isinstance(tone_network, ToneNetwork)
    match stage:
        case "pixels":
            weights = initialize_weights(DENOISER_LAYER_SHAPES, ["head"])
            denoiser.load_state_dict(weights, strict=False)
            pretrain_denoiser(frontend, photos, rng, step_count, None)
            save_weights()
        case "features":
            pretrain_denoiser(frontend, photos, rng, step_count, load_feature_loss())
            save_weights()
        case "illumination":
            output_layers = ["head", "tint", "offset_color", "offset_profile"]
            tone_network.load_state_dict(initialize_weights(TONE_LAYER_SHAPES, output_layers))
            compute_loss = IlluminationTask(tone_network, photos, rng).compute_loss
            train_networks(stage, {tone_network: 4e-3}, step_count, compute_loss, save_weights)
        case "low-light":
            denoising_loss = RenderingTask(frontend, photos, rng).compute_denoising_loss
            train_networks(stage, {denoiser: 2e-3}, step_count, denoising_loss, save_weights)
        case "joint":
            task = RenderingTask(frontend, photos, rng)
            illumination_task = IlluminationTask(tone_network, photos, rng)

            def compute_joint_loss() -> Tensor:
                # On features alone, the tone network learns to leave shadows dark.
                anchor_loss = _ILLUMINATION_WEIGHT * illumination_task.compute_loss(batch_size=4)
                return task.compute_joint_loss(load_feature_loss()) + anchor_loss

            learning_rates = {denoiser: 1e-3, tone_network: 1e-4}
            train_networks(stage, learning_rates, step_count, compute_joint_loss, save_weights)


def main() -> None:
    """Parse the arguments, and run the stages."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("labels", type=Path, help="a COCO file that lists the photos")
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--stages", nargs="+", choices=STEP_COUNTS, default=list(STEP_COUNTS))
    parser.add_argument("--steps", type=int, nargs="+", help="one count for each of --stages")
    parser.add_argument(
        "--weights",
        type=Path,
        default=DENOISER_WEIGHTS_PATH.parent,
        help="the output directory of the stage to continue from (default: the bundled weights)",
    )
    args = parser.parse_args()
    step_counts = args.steps or [STEP_COUNTS[stage] for stage in args.stages]
    if len(step_counts) != len(args.stages):
        parser.error(f"--steps has {len(step_counts)} counts, expected {len(args.stages)}")
    frontend = AdaptiveFrontend().requires_grad_(False)
    networks = get_networks(frontend)
    for file_name, network in networks.items():
        network.load_state_dict(network.state_dict() | load_file(args.weights / file_name))
    directory = OutputDirectory(args.output, "train adaptive", "choose another --output")
    directory.prepare_outputs(f"{stage}/{name}" for stage in args.stages for name in networks)
    paths = [args.images / record["file_name"] for record in read_coco(args.labels).records]
    photos = [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in paths]
    if unreadable := [path for path, photo in zip(paths, photos, strict=True) if photo is None]:
        parser.error(f"{unreadable[0]}: cannot be read as an image")
    torch.set_flush_denormal(True)  # denormal gradients are slow on a CPU
    for stage, step_count in zip(args.stages, step_counts, strict=True):
        save_weights = partial(write_weights, frontend, directory, stage)
        run_stage(stage, step_count, frontend, cast(list[np.ndarray], photos), save_weights)


if __name__ == "__main__":
    main()
