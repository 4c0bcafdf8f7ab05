"""The training loop of an adaptation, which can be interrupted and resumed."""

from __future__ import annotations

import io
import time
from contextlib import closing

import torch

from rawdet.adaptation.distillation import Distillation
from rawdet.adaptation.selection import StudentSelector
from rawdet.utils.concurrency import make_progress_bar, prefetch_results
from rawdet.utils.errors import RawError
from rawdet.utils.output_directory import OutputDirectory

STATE_FILE_NAME = "adapting.pth"
"""The checkpoint from which an interrupted adaptation resumes."""

_SAVE_INTERVAL_SECONDS = 60


def train_student(
    distillation: Distillation, selector: StudentSelector, output_directory: OutputDirectory
) -> None:
    """Train `distillation.student` in place, resuming from `STATE_FILE_NAME` if it is present.

    The random numbers of a step depend only on the seed and the step index, so a resumed run
    equals an uninterrupted one.

    Args:
        distillation: the models, the data and the loss. The student has its initial weights.
        selector: scores the student at the schedule's `checkpoint_steps`.
        output_directory: where `STATE_FILE_NAME` is saved periodically.

    Raises:
        RawError: if a gradient is not finite.
    """
    schedule = distillation.schedule
    stages = distillation.stages
    state = None
    if output_directory.owns_file(STATE_FILE_NAME):
        state_path = output_directory.directory / STATE_FILE_NAME
        state = torch.load(state_path, distillation.student.device, weights_only=True)
    optimizer = distillation.build_optimizer(state["optimizer"] if state else None)
    start_step = 0
    if state:
        # Match by position: in files from 0.4.0, a fused convolution and its norm have other keys.
        tensors = state["stages"].values()
        stages.load_state_dict(dict(zip(stages.state_dict(), tensors, strict=True)))
        if "selection" in state:
            selector.load_state_dict(state["selection"])
        start_step = state["step"]

    def save_state(step_count: int) -> None:
        content = {
            "stages": stages.state_dict(),
            "optimizer": optimizer.state_dict(),
            "selection": selector.state_dict(),
            "step": step_count,
        }
        buffer = io.BytesIO()
        torch.save(content, buffer)
        output_directory.write_bytes(STATE_FILE_NAME, buffer.getvalue())

    last_save_time = time.monotonic()
    steps = range(start_step, schedule.steps)
    thread_count = distillation.student.decoder_thread_count
    with (
        make_progress_bar(schedule.steps, "adapt", "step", completed_count=start_step) as progress,
        closing(prefetch_results(distillation.load_batch, steps, thread_count)) as batches,
    ):
        for step, batch in zip(steps, batches, strict=True):
            loss = distillation.compute_loss(batch)
            stages.zero_grad()
            loss.backward()
            gradients = [weight.grad for weight in stages.parameters() if weight.grad is not None]
            if not torch.nn.utils.get_total_norm(gradients).isfinite():
                raise RawError(
                    f"{output_directory.directory}: adaptation diverged at step {step} "
                    f"with --ev {schedule.ev:g}; use a higher --ev"
                )
            optimizer.param_groups[0]["lr"] = distillation.get_learning_rate(step)
            optimizer.step()
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            progress.update()
            if step + 1 in schedule.checkpoint_steps[:-1]:
                with progress.external_write_mode():
                    selector.score_checkpoint(step + 1, is_last=False)
            if time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS:
                save_state(step + 1)
                last_save_time = time.monotonic()
    selector.score_checkpoint(schedule.steps, is_last=True)
