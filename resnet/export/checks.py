"""Holds each export to the checkpoint that it was made from, before it appears."""

import dataclasses
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.inference import runners
from resnet.inference.answers import Answer
from resnet.inference.exports import Export
from resnet.tasks.ood import OodDetector

_DIFFERENCE_TO_WARN_OF = 0.25  # Only int8's tolerance is wider.
_MIN_SPREAD = 0.01
_WIDEST_LOGITS = 80.0
_WIDEST_LOGITS_IN_256_STEPS = 4.0


@dataclasses.dataclass(frozen=True)
class Reference:
    """Encoded images, their centre crops, and what the checkpoint's own network makes of those."""

    images: Sequence[bytes]
    crops: np.ndarray
    logits: np.ndarray
    embeddings: np.ndarray


def drawn_images(side: int, count: int) -> list[bytes]:
    """Returns JPEGs of smooth fields of colour, which drive a network more as photographs do than noise does."""
    random = np.random.default_rng(0)
    size = (side * 3 // 2, side * 5 // 4)
    images = []
    for _ in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8))
        encoded = io.BytesIO()
        coarse.resize(size, Image.Resampling.BICUBIC).save(encoded, "JPEG")
        images.append(encoded.getvalue())
    return images


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _relative_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    return _root_mean_square(actual - expected) / max(_root_mean_square(expected), _MIN_SPREAD)


def _largest_difference(
    runner: runners.ExportRunner, answers: Sequence[Answer], reference: Reference, detector: OodDetector | None
) -> float:
    """Returns how far the logits, embeddings or out-of-distribution scores are off. It is NaN if any of them is."""
    # Folds are averaged as probabilities, which int8 rounds.
    has_rounded_probabilities = runner.description.is_ensemble and runner.export.format.is_int8
    widest = _WIDEST_LOGITS_IN_256_STEPS if has_rounded_probabilities else _WIDEST_LOGITS
    logits = runner.task.comparable_logits(np.array([answer.logits for answer in answers]), widest)
    expected_logits = runner.task.comparable_logits(reference.logits, widest)
    embeddings = np.array([answer.embedding for answer in answers])
    differences = [
        _relative_difference(logits, expected_logits),
        _relative_difference(embeddings, reference.embeddings),
    ]
    if detector is not None:
        scores = np.array([answer.familiarity for answer in answers])
        differences.append(np.abs(scores - detector.score(reference.embeddings)).max())
    return float(np.max(differences))


def check(name: str, export: Export, reference: Reference, detector: OodDetector | None = None) -> None:
    """Raises UserError if the export's outputs differ from `reference` by more than its format's tolerance."""
    runner = runners.load(export)
    inputs = list(reference.crops) if runner.takes_crops else reference.images
    results = runner.run(inputs, embeddings=True)
    answers = [result for result in results if isinstance(result, Answer)]
    if len(answers) < len(results):
        raise UserError(f"The {name} export cannot read the images that the checkpoint can. Nothing was exported.")
    difference = _largest_difference(runner, answers, reference, detector)
    if np.isnan(difference) or difference > export.format.tolerance:
        advice = " Train with --quantization_aware, or leave it out." if export.format.is_int8 else ""
        raise UserError(
            f"The {name} export's outputs differ from the checkpoint's by {difference:.1%}. None was written.{advice}"
        )
    if difference > _DIFFERENCE_TO_WARN_OF:
        console.warning(f"The {name} export's outputs differ from the checkpoint's by {difference:.0%}. Evaluate it.")
