"""The size of a network's input: one side, or a height and a width."""

import math
from collections.abc import Sequence

Size = int | tuple[int, int]


def sides(size: int | Sequence[int]) -> tuple[int, int]:
    """Returns the height and the width."""
    if isinstance(size, int):
        return size, size
    return size[0], size[1]


def shape(size: Size) -> tuple[int, int, int]:
    """Returns the shape of one RGB image."""
    height, width = sides(size)
    return height, width, 3


def square_side(size: Size) -> int:
    """Returns the side of a square with as many pixels."""
    return math.isqrt(math.prod(sides(size)))


def with_long_side(size: Size, side: int) -> Size:
    """Returns the size of the same proportions whose longer side is `side`."""
    if isinstance(size, int):
        return side
    height, width = (max(round(length * side / max(size)), 1) for length in size)
    return height, width


def text(size: Size) -> str:
    """Returns it as users read it: `224`, or `128×256`."""
    return str(size) if isinstance(size, int) else f"{size[0]}×{size[1]}"
