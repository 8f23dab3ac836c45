"""What the out-of-fold answers promise about new images."""

import numpy as np

from resnet.report import uncertainty
from resnet.tasks.regression import number_text
from resnet.tasks.scored import Scored


def expected_interval(accuracy: float, training_images: int, new_images: int | None) -> tuple[float, float]:
    """Returns the 95% interval of the accuracy on so many new images, or on all of them. Both samples add noise."""
    count = training_images if new_images is None else 1 / (1 / training_images + 1 / new_images)
    return uncertainty.wilson_interval(accuracy, max(round(count), 1))


def _describe_numbers(out_of_fold: Scored) -> str:
    labels, values = out_of_fold.labels, np.asarray(out_of_fold.probabilities)
    error = f"a mean absolute error of {number_text(out_of_fold.metrics['mae'])}"
    if "r2" not in out_of_fold.metrics:
        return error
    low, high = uncertainty.r2_interval(labels, values)
    r2 = f"an R2 of {out_of_fold.metrics['r2']:.3f} ({low:.3f} to {high:.3f})"
    return f"{r2} and {error}, from {len(labels):,} out-of-fold answers"


def describe(out_of_fold: Scored, held_out_images: int) -> str:
    """Returns the expected score in words, with its interval; and that for the held-out split, if there is one."""
    if not out_of_fold.task.has_classes:
        return _describe_numbers(out_of_fold)
    accuracy = out_of_fold.metrics["top_1_accuracy"]
    training_images = len(out_of_fold.labels)
    low, high = expected_interval(accuracy, training_images, None)
    text = f"an accuracy of {accuracy:.1%} ({low:.1%} to {high:.1%}), from {training_images:,} out-of-fold answers"
    if not held_out_images:
        return text
    low, high = expected_interval(accuracy, training_images, held_out_images)
    return f"{text}; on {held_out_images:,} new images, {low:.1%} to {high:.1%}"
