"""Writes a run's rows and evaluations into its model folder."""

from collections.abc import Mapping

from resnet.common.base import console
from resnet.common.storage import files, text_files
from resnet.common.storage.run_log import EventLog, Row, RunLog
from resnet.settings.params import Params
from resnet.tasks.task import Task

FORMAT_VERSION = 1
FILE_NAME = "eval_results.json"


def _log_columns(task: Task) -> list[str]:
    training = ["step", "loss", task.train_metric_name, "learning_rate", "images_per_sec", "input_wait_fraction"]
    scores = ("top_1_accuracy", "top_5_accuracy") if task.has_classes else task.whole_set_metrics
    return [*training, *scores, "eval_loss", "num_examples", "split"]


def _column(metric: str) -> str:
    """Returns an evaluation metric's name in the log, where `loss` is the training loss."""
    return "eval_loss" if metric == "loss" else metric


class Results:
    """Only the chief writes, and only where there is a model folder."""

    def __init__(self, params: Params, is_chief: bool) -> None:
        self._params = params
        self._writes = bool(params.model_dir) and is_chief
        self._log = RunLog(params.model_dir, _log_columns(params.task))
        self._evaluations: list[Row] = []
        self._training_events = EventLog(params.model_dir)
        eval_folder = "eval_test" if params.eval_split == "test" else "eval"
        self._eval_events = EventLog(files.join(params.model_dir, eval_folder))

    def rewind(self, step: int) -> list[int]:
        """Drops the rows after `step`, and returns the steps at which this split was evaluated."""
        rows = self._log.rewind(step) if self._writes else []
        self._evaluations = [row for row in rows if row.get("split") == self._params.eval_split]
        return [row["step"] for row in self._evaluations]

    def history(self, metric: str) -> dict[int, float]:
        """Returns the metric by step, from each step's first evaluation, which is the run's own.

        It is empty but on the chief.
        """
        column = _column(metric)
        return {row["step"]: row[column] for row in reversed(self._evaluations) if column in row}

    def add_training_row(self, row: Row) -> None:
        if not self._writes:
            return
        self._log.add(row)
        if not self._params.skip_host_call:
            self._training_events.add(row["step"], row)

    def _show(self, step: int, metrics: Mapping[str, float]) -> None:
        params = self._params
        parts = [params.task.headline(metrics, params.num_label_classes)]
        watched = params.early_stopping_metric
        if watched in metrics and watched not in ("top_1_accuracy", "loss", params.task.main_metric):
            parts.append(f"{watched} {metrics[watched]:.4f}")
        if "threshold" in metrics:
            names = [name for name in ("recall", "precision", "false_alarm_rate") if name in metrics]
            parts += [f"{name.replace('_', ' ')} {metrics[name]:.1%}" for name in names]
        parts.append(f"loss {metrics['loss']:.4f}")
        console.info(f"Step {step:,}, {params.eval_split}: {', '.join(parts)} on {metrics['num_examples']:,} images")

    def show_and_save(self, step: int, metrics: Mapping[str, float], **extra_keys: str) -> None:
        """Prints an evaluation and writes eval_results.json, but adds nothing to the logs."""
        self._show(step, metrics)
        if self._writes:
            results = {**metrics, "global_step": step, "split": self._params.eval_split, **extra_keys}
            text_files.write_json(files.join(self._params.model_dir, FILE_NAME), FORMAT_VERSION, results)

    def add_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Does what `show_and_save` does, and adds the evaluation to the logs."""
        self.show_and_save(step, metrics)
        if not self._writes:
            return
        row: Row = {"step": step}
        for metric, value in metrics.items():
            row[_column(metric)] = value
        row["split"] = self._params.eval_split
        self._log.add(row)
        self._evaluations.append(row)
        self._eval_events.add(step, metrics)
        self.flush()

    def flush(self) -> None:
        for log in (self._log, self._training_events, self._eval_events):
            log.flush()
