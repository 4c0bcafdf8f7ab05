"""Progress bars and summaries that replace the training log on the console."""

from __future__ import annotations

import contextlib
import io
import math
from collections.abc import Collection, Iterator
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators
from detectron2.utils import comm

from rawdet.d2.data.catalog import read_dataset_labels
from rawdet.d2.engine.trainer import Trainer
from rawdet.utils.concurrency import make_progress_bar
from rawdet.utils.iterables import join_truncated

_LOSS_WINDOW_SIZE = 20


class ProgressBarTrainer(Trainer):
    """A `Trainer` that displays progress bars for training and evaluation."""

    def build_hooks(self) -> list[HookBase]:
        """Add the training progress bar to the hooks of `Trainer`."""
        return [_TrainingProgressHook(), *super().build_hooks()]

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        """Add a progress bar, over the frames of this process, to the evaluator of `Trainer`."""
        evaluator = super().build_evaluator(cfg, dataset_name)  # if it raises, no bar is shown
        frame_count = len(read_dataset_labels(dataset_name).records)
        progress = _ProgressEvaluator(math.ceil(frame_count / comm.get_world_size()))
        return DatasetEvaluators([progress, evaluator])


class _TrainingProgressHook(HookBase):
    """Displays the number of completed steps, a moving average of the loss, and the latest AP."""

    def before_train(self) -> None:
        self._progress_bar = make_progress_bar(
            self.trainer.max_iter, "train", "step", comm.is_main_process(), self.trainer.start_iter
        )

    def after_step(self) -> None:
        if comm.is_main_process():
            loss = self.trainer.storage.history("total_loss").avg(_LOSS_WINDOW_SIZE)
            text = f"loss {loss:.3f}"
            if latest_ap := self.trainer.storage.latest().get("bbox/AP"):
                text += f", AP {latest_ap[0]:.1f} at step {latest_ap[1] + 1}"
            self._progress_bar.set_postfix_str(text, refresh=False)
        self._progress_bar.update()

    def after_train(self) -> None:
        self._progress_bar.close()


class _ProgressEvaluator(DatasetEvaluator):
    """Displays the number of evaluated frames, and computes no metrics."""

    def __init__(self, frame_count: int) -> None:
        self._progress_bar = make_progress_bar(
            frame_count, "score", "frame", comm.is_main_process()
        )

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        self._progress_bar.update(len(inputs))

    def evaluate(self) -> None:
        self._progress_bar.close()


@contextlib.contextmanager
def suppress_stdout() -> Iterator[None]:
    """Discard stdout, where pycocotools prints metrics that the log also contains."""
    with contextlib.redirect_stdout(io.StringIO()):
        yield


def format_dataset_summary(name: str) -> str:
    """Return one line with the frame count, box count and labeled classes of the dataset `name`."""
    labels = read_dataset_labels(name)
    class_indices = [
        box["category_id"] for record in labels.records for box in record.get("annotations", ())
    ]
    labeled_indices = set(class_indices)
    class_names = join_truncated(
        [name for index, name in enumerate(labels.class_names) if index in labeled_indices]
    )
    summary = f"{name}: {len(labels.records)} frames, {len(class_indices)} boxes"
    return f"{summary} of {class_names}" if class_names else summary


def format_evaluation_results(
    cfg: CfgNode, results: dict[str, Any], selection_datasets: Collection[str] = ()
) -> Iterator[str]:
    """Yield lines with the overall and per-class metrics of each dataset and task.

    Args:
        cfg: The config whose `DATASETS.TEST` was evaluated.
        results: The return value of `Trainer.test`, which is keyed by dataset only if there are
            several datasets.
        selection_datasets: The datasets whose frames selected the checkpoint, to be labeled so.
    """
    if len(cfg.DATASETS.TEST) > 1:
        results_by_dataset = results
    else:
        results_by_dataset = dict.fromkeys(cfg.DATASETS.TEST, results)
    for dataset_name, metrics_by_task in results_by_dataset.items():
        for task, metrics in metrics_by_task.items():
            if task == "box_proposals":
                recalls = ", ".join(f"{key} {metrics[key]:.1f}" for key in ("AR@100", "AR@1000"))
                yield f"Proposals on {dataset_name}: {recalls}"
                continue
            overall = ", ".join(f"{key} {metrics[key]:.1f}" for key in ("AP", "AP50", "AP75"))
            if dataset_name in selection_datasets:
                overall += " (optimistic: these frames selected the checkpoint)"
            yield f"{'Masks' if task == 'segm' else 'Boxes'} on {dataset_name}: {overall}"
            per_class = [
                f"{key.removeprefix('AP-')} {value:.1f}"
                for key, value in metrics.items()
                if key.startswith("AP-") and not math.isnan(value)
            ]
            yield "  AP by class: " + join_truncated(per_class)
