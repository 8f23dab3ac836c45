"""Writes a run's rows and evaluations into its model folder."""

from collections.abc import Mapping

from resnet.common.base import console
from resnet.common.storage import files, text_files
from resnet.common.storage.run_log import EventLog, Row, RunLog
from resnet.settings.params import Params

FORMAT_VERSION = 1
_TRAIN_COLUMNS = ("step", "loss", "train_accuracy", "learning_rate", "images_per_sec", "input_wait_fraction")
_EVAL_COLUMNS = ("top_1_accuracy", "top_5_accuracy", "eval_loss", "num_examples", "split")


class Results:
    """Only the chief writes, and only where there is a model folder."""

    def __init__(self, params: Params, is_chief: bool) -> None:
        self._params, self._writes = params, bool(params.model_dir) and is_chief
        self._log = RunLog(params.model_dir, (*_TRAIN_COLUMNS, *_EVAL_COLUMNS))
        self._evaluations: list[Row] = []
        self._training_events = EventLog(params.model_dir)
        self._eval_events = EventLog(files.join(params.model_dir, "eval" + "_test" * (params.eval_split == "test")))

    def rewind(self, step: int) -> list[int]:
        """Drops the rows after `step`, and returns the steps at which this split was evaluated."""
        rows = self._log.rewind(step) if self._writes else []
        self._evaluations = [row for row in rows if row.get("split") == self._params.eval_split]
        return [row["step"] for row in self._evaluations]

    def history(self, metric: str) -> dict[int, float]:
        """Each step's first evaluation, which is the run's own. Only the chief has them."""
        column = "eval_loss" if metric == "loss" else metric
        return {row["step"]: row[column] for row in reversed(self._evaluations) if column in row}

    def add_training_row(self, row: Row) -> None:
        if self._writes:
            self._log.add(row)
            if not self._params.skip_host_call:
                self._training_events.add(row["step"], row)

    def show_and_save(self, step: int, metrics: Mapping[str, float], **more: str) -> None:
        params, name = self._params, self._params.early_stopping_metric
        is_shown = name in ("top_1_accuracy", "loss", "mean_average_precision") or name not in metrics
        watched = "" if is_shown else f"{name} {metrics[name]:.4f}, "
        console.info(
            f"Step {step:,}, {params.eval_split}: {params.task.headline(metrics, params.num_label_classes)}, {watched}"
            f"loss {metrics['loss']:.4f} on {metrics['num_examples']:,} images"
        )
        if self._writes:
            results = {**metrics, "global_step": step, "split": params.eval_split, **more}
            text_files.write_json(files.join(params.model_dir, "eval_results.json"), FORMAT_VERSION, results)

    def add_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self.show_and_save(step, metrics)
        if not self._writes:
            return
        row: Row = {"step": step, **{"eval_loss" if name == "loss" else name: value for name, value in metrics.items()}}
        self._log.add(row | {"split": self._params.eval_split})
        self._evaluations.append(row)
        self._eval_events.add(step, metrics)
        self.flush()

    def flush(self) -> None:
        for log in (self._log, self._training_events, self._eval_events):
            log.flush()
