"""Where an export finds a class, with no gradient: how its answer falls as each part is covered (Zeiler, 2014)."""

import numpy as np
from PIL import Image

from resnet.images import heat
from resnet.images.reading import BadImageError
from resnet.inference.answers import Answer, Runner

_CELLS, _COVERED = 7, 2


def _log_odds(answer: Answer | BadImageError, index: int) -> float:
    if isinstance(answer, BadImageError):
        raise answer
    return answer.task.log_odds(answer.logits, index)


def saliency(runner: Runner, image: Image.Image, index: int) -> np.ndarray:
    """It runs the network 36 times. The cover has the image's mean colour, which adds the fewest edges."""
    left, top, right, bottom = heat.seen_box(image, runner.preprocessing)
    xs, ys = (np.linspace(*ends, _CELLS + 1).round().astype(int).tolist() for ends in ((left, right), (top, bottom)))
    colour, corners = image.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0)), range(_CELLS - _COVERED + 1)
    sums, counts = np.zeros((2, _CELLS, _CELLS))
    for row in corners:
        covered = [image.copy() for _ in corners]
        for column, one in enumerate(covered):
            one.paste(colour, (xs[column], ys[row], xs[column + _COVERED], ys[row + _COVERED]))  # type: ignore[arg-type]
        for column, answer in enumerate(runner.run(list(map(runner.prepare, covered)))):
            cells = np.s_[row : row + _COVERED, column : column + _COVERED]
            sums[cells] -= _log_odds(answer, index)
            counts[cells] += 1
    return np.asarray(sums / counts)
