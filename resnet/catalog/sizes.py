"""The size of a network's input: one side, or a height and a width."""

import math
from collections.abc import Sequence

Size = int | tuple[int, int]


def sides(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def shape(size: Size) -> tuple[int, int, int]:
    return *sides(size), 3


def square_side(size: Size) -> int:
    """Of a square with as many pixels."""
    return math.isqrt(math.prod(sides(size)))


def with_long_side(size: Size, side: int) -> Size:
    if isinstance(size, int):
        return side
    height, width = (max(round(one * side / max(size)), 1) for one in size)
    return height, width


def text(size: Size) -> str:
    return str(size) if isinstance(size, int) else f"{size[0]}×{size[1]}"
