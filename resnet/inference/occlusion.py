"""Where an export finds a class, with no gradient: how its answer falls as each part is covered (Zeiler, 2014)."""

import numpy as np
from PIL import Image

from resnet.images import heat
from resnet.images.reading import BadImageError
from resnet.inference.answers import Answer, Runner

_GRID_CELLS = 7  # Along each side.
_COVER_CELLS = 2


def _log_odds(answer: Answer | BadImageError, class_id: int) -> float:
    if isinstance(answer, BadImageError):
        raise answer
    return answer.task.log_odds(answer.logits, class_id)


def _cell_edges(start: float, end: float) -> list[int]:
    return [round(edge) for edge in np.linspace(start, end, _GRID_CELLS + 1)]


def saliency(runner: Runner, image: Image.Image, class_id: int) -> np.ndarray:
    """Returns a grid that is highest where covering the image lowers the class most. It runs the network 36 times."""
    left, top, right, bottom = heat.seen_box(image, runner.preprocessing)
    xs = _cell_edges(left, right)
    ys = _cell_edges(top, bottom)
    mean_colour = image.resize((1, 1), Image.Resampling.BOX).getpixel((0, 0))  # As a cover, it adds the fewest edges.

    def covered_at(row: int, column: int) -> Image.Image:
        box = (xs[column], ys[row], xs[column + _COVER_CELLS], ys[row + _COVER_CELLS])
        covered = image.copy()
        covered.paste(mean_colour, box)  # type: ignore[arg-type]
        return covered

    positions = range(_GRID_CELLS - _COVER_CELLS + 1)
    sums = np.zeros((_GRID_CELLS, _GRID_CELLS))
    counts = np.zeros((_GRID_CELLS, _GRID_CELLS))
    for row in positions:
        batch = [runner.prepare(covered_at(row, column)) for column in positions]
        for column, answer in enumerate(runner.run(batch)):
            cells = np.s_[row : row + _COVER_CELLS, column : column + _COVER_CELLS]
            sums[cells] -= _log_odds(answer, class_id)
            counts[cells] += 1
    return np.asarray(sums / counts)
