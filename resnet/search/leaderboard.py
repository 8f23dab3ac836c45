"""Ranks a search's trials, and writes leaderboard.csv and the report's table."""

import math
from collections.abc import Sequence

from resnet.catalog import sizes
from resnet.common.storage import files, text_files
from resnet.report import stored
from resnet.search.record import SearchRecord, Trial
from resnet.tasks import kinds

FILE_NAME = "leaderboard.csv"


def ranked(trials: Sequence[Trial], metric: str) -> list[Trial]:
    """Returns the best first. The loss settles a tie, and a trial for which the metric is not defined comes last."""
    sign = 1 if kinds.is_better_lower(metric) else -1

    def badness(trial: Trial) -> tuple[float, float]:
        score = sign * trial.metrics[metric] if metric in trial.metrics else math.inf
        return score, trial.metrics["loss"]

    return sorted(trials, key=badness)


def best(record: SearchRecord) -> Trial:
    """Returns the leading trial of a search that has any."""
    return ranked(record.trials, record.metric)[0]


def write(model_dir: str, record: SearchRecord) -> None:
    columns = ["rank", "weights", "image_size", "resize_mode", "eval_flip", "head", "metric", "score", "loss"]
    lines = [text_files.csv_line([*columns, "seconds", "megabytes", "latency_ms", "epochs", "teacher"])]
    shown = []
    for rank, trial in enumerate(ranked(record.trials, record.metric), 1):
        features = trial.features
        score = trial.metrics.get(record.metric)
        view = [sizes.text(features.image_size), features.resize_mode, str(features.eval_flip).lower()]
        scores = [record.metric, "" if score is None else round(score, 6), round(trial.metrics["loss"], 6)]
        costs = [round(trial.seconds, 1), round(trial.megabytes, 1), round(trial.latency_ms, 1)]
        fine_tuning = [features.epochs, features.teacher.describe() if features.teacher else ""]
        lines.append(text_files.csv_line([rank, features.weights, *view, trial.head, *scores, *costs, *fine_tuning]))
        shown.append(
            stored.LeaderboardRow(
                features.describe(), trial.head, score, trial.seconds, trial.megabytes, trial.latency_ms
            )
        )
    files.write_text(files.join(model_dir, FILE_NAME), "".join(lines))
    stored.write(model_dir, stored.Leaderboard(record.metric, record.expected, shown))
