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

_INT8_WORTH_A_WORD = 0.25
_LEAST_SPREAD, _WIDEST_LOGITS, _WIDEST_IN_256_STEPS = 0.01, 80.0, 4.0


@dataclasses.dataclass(frozen=True)
class Reference:
    """Encoded images, their centre crops, and what the checkpoint's own network makes of those."""

    images: Sequence[bytes]
    crops: np.ndarray
    logits: np.ndarray
    embeddings: np.ndarray


def drawn_images(side: int, count: int) -> list[bytes]:
    """Smooth fields of colour, which drive a network more as photographs do than noise does."""
    images, random = [], np.random.default_rng(0)
    for _ in range(count):
        coarse, output = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8)), io.BytesIO()
        coarse.resize((side * 3 // 2, side * 5 // 4), Image.Resampling.BICUBIC).save(output, "JPEG")
        images.append(output.getvalue())
    return images


def _difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.sqrt(np.mean((ours - theirs) ** 2)) / max(np.sqrt(np.mean(theirs**2)), _LEAST_SPREAD))


def check(name: str, export: Export, reference: Reference, familiarity: OodDetector | None = None) -> None:
    runner = runners.load(export)
    results = runner.run(list(reference.crops) if runner.takes_crops else reference.images, embeddings=True)
    answers = [answer for answer in results if isinstance(answer, Answer)]
    if len(answers) < len(results):
        raise UserError(f"The {name} export cannot read the images that the checkpoint can. Nothing was exported.")
    logits, embeddings = np.array([one.logits for one in answers]), np.array([one.embedding for one in answers])
    # Folds are averaged as probabilities, which int8 rounds.
    most = _WIDEST_IN_256_STEPS if runner.description.is_ensemble and export.format.is_int8 else _WIDEST_LOGITS
    ours, theirs = (runner.description.task.comparable_logits(one, most) for one in (logits, reference.logits))
    difference = np.max([_difference(ours, theirs), _difference(embeddings, reference.embeddings)])
    if familiarity is not None:
        scores = np.array([one.familiarity for one in answers]), familiarity.score(reference.embeddings)
        difference = np.max([difference, np.abs(scores[0] - scores[1]).max()])
    if not difference <= export.format.tolerance:
        cure = " Train with --quantization_aware, or leave it out." if export.format.is_int8 else ""
        raise UserError(
            f"The {name} export's outputs differ from the checkpoint's by {difference:.1%}. None was written.{cure}"
        )
    if difference > _INT8_WORTH_A_WORD:
        console.warning(f"The {name} export's outputs differ from the checkpoint's by {difference:.0%}. Evaluate it.")
