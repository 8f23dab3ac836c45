"""Reads a column of numbers as spreadsheets save them: with either decimal mark, grouped digits, or a unit."""

import dataclasses
import re
from collections.abc import Collection

from resnet.common.base.errors import UserError

_LARGEST = 1e30  # Float32 ends soon after.
_UNIT = re.compile(r"(?:^|(?<=^-))[$€£¥]\s*|\s*[$€£¥%]$")
_ACCOUNTANTS_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
# Full-width digits and signs, and the typographer's minus.
_PLAIN_SIGNS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF1A)} | {0x2212: ord("-")}


def _pattern(decimal_mark: str, group_mark: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{group_mark}\s'][0-9]{{3}})+"
    digits = rf"(?:{grouped}|[0-9]+)(?:[{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+"
    return re.compile(rf"[-+]?(?:{digits})(?:[eE][-+]?[0-9]{{1,3}})?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}  # By the decimal mark.


@dataclasses.dataclass(frozen=True)
class NumberCells:
    """A row's cells as they are written, and the names of their columns."""

    names: tuple[str, ...]
    cells: tuple[str, ...]


def _readings(cell: str) -> dict[str, float]:
    """Returns the cell's value under each decimal mark with which it is a number."""
    text = cell.translate(_PLAIN_SIGNS)
    if accounted := _ACCOUNTANTS_NEGATIVE.fullmatch(text):
        text = "-" + _UNIT.sub("", accounted[1] or accounted[2])
    text = _UNIT.sub("", text)
    readings = {}
    for mark, pattern in _PATTERNS.items():
        if pattern.fullmatch(text):
            value = float(re.sub(rf"[^-+0-9eE{mark}]", "", text).replace(",", "."))
            if abs(value) < _LARGEST:
                readings[mark] = value
    return readings


def _decimal_mark(column: str, readings: dict[str, dict[str, float]]) -> str:
    """Returns the mark for cells such as 1,250, going by the column's others. Raises UserError if they do not tell."""
    shown = {mark for by_mark in readings.values() if len(by_mark) == 1 for mark in by_mark}
    unclear = [cell for cell, by_mark in readings.items() if len(set(by_mark.values())) > 1]
    if len(shown) == 1:
        return shown.pop()
    has_hundreds = any(len(cell) == 3 and cell.isdecimal() for cell in readings)  # As in 950, beside 1.200.
    if unclear and (shown or has_hundreds or any("," in cell for cell in unclear)):
        raise UserError(
            f"In the column {column}, {unclear[0]} may have a decimal mark or a mark for thousands. Save the column "
            "without marks for thousands, and with a number of decimals other than three."
        )
    return "."


def parse(column: str, cells: Collection[str]) -> dict[str, float]:
    """Returns the value of each cell that is a number. Raises UserError if the column is ambiguous."""
    readings = {cell: by_mark for cell in cells if (by_mark := _readings(cell))}
    units = {"".join(_UNIT.findall(cell.strip("()-"))).strip() for cell in readings}
    if len(units - {""}) > 1 or units == {"", "%"}:
        raise UserError(f"The column {column} mixes units: {', '.join(sorted(unit or 'none' for unit in units))}.")
    mark = _decimal_mark(column, readings)
    return {cell: by_mark.get(mark, next(iter(by_mark.values()))) for cell, by_mark in readings.items()}


def look_like_measurements(class_names: Collection[str], images: int) -> bool:
    """Returns whether the classes are numbers: with fractions, or nearly one for each image."""
    values = [next(iter(by_mark.values())) for by_mark in map(_readings, class_names) if by_mark]
    if len(values) < max(0.9 * len(class_names), 3):
        return False
    has_fractions = not all(value.is_integer() for value in values)
    return has_fractions or len(values) >= max(images / 3, 10)
