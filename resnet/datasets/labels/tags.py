"""Several labels for one image. Its label is then one text: a MARK before each tag, or a MARK alone for none."""

import collections
import re
from collections.abc import Iterable, Mapping

from resnet.common.base import console
from resnet.common.base.errors import UserError, some
from resnet.datasets.labels import names

MARK = "\x1f"
ROW = "\x1e"  # Between the cells of an image's rows, until it is known what separates the tags in them.
SEPARATORS = {"semicolon": ";", "bar": "|", "comma": ",", "space": " ", "none": MARK}  # The first that occurs counts.
_LIST_ITEM = re.compile(r""" "([^"]*)" | '([^']*)' | ([^\s,\[\]]+) """, re.VERBOSE)
_MOST_SHOWN = 80
Splits = Mapping[str, Mapping[str, str]]


def joined(tags: Iterable[str]) -> str:
    return MARK + MARK.join(sorted(set(tags)))


def of(label: str) -> list[str]:
    """A plain label is its own one tag."""
    return list(filter(None, label.split(MARK)))


def _is_list(cell: str) -> bool:
    return cell[:1] + cell[-1:] == "[]"


def _in_cell(cell: str, separator: str) -> list[str]:
    if cell.startswith(MARK):
        return of(cell)
    pieces = map("".join, _LIST_ITEM.findall(cell)) if _is_list(cell) else cell.split(separator)
    return list(filter(None, map(str.strip, pieces)))


def _separator(labels: set[str]) -> str:
    """Where rows repeat or cells hold lists, a space is part of a tag's name."""
    cells = {cell for label in labels for cell in label.split(ROW) if not cell.startswith(MARK)}
    found = [name for name, sign in SEPARATORS.items() if any(sign in cell for cell in cells if not _is_list(cell))]
    if len(signs := [name for name in found if name != "space"]) > 1:
        raise UserError(f"The tags may be separated by a {' or a '.join(signs)}. Give one as --tag_separator.")
    is_told = any(ROW in label for label in labels) or any(map(_is_list, cells))
    return found[0] if signs or (found and not is_told) else "none"


def parsed(splits: Splits, separator: str) -> tuple[dict[str, dict[str, str]], str]:
    """From the cells as they were written, with a sentence on how they were read."""
    uses = collections.Counter(label for images in splits.values() for label in images.values())
    separator = _separator(set(uses)) if separator == "auto" else separator
    sets = {one: [tag for cell in one.split(ROW) for tag in _in_cell(cell, SEPARATORS[separator])] for one in uses}
    if merged := names.commonest_spellings(tag for label in uses.elements() for tag in sets[label]):
        pairs = some(f"{tag!r} as {other!r}" for tag, other in merged.items())
        console.notice(f"Spellings of one tag are one class: reading {pairs}.")
    new = {label: joined(merged.get(tag, tag) for tag in found) for label, found in sets.items()}
    mean = sum(count * len(of(new[label])) for label, count in uses.items()) / max(uses.total(), 1)
    note = f"{mean:.2f} an image; {sum(uses[label] for label in uses if not sets[label]):,} images have none"
    note += f"; a {separator} separates them (--tag_separator)" * (separator != "none")
    return {name: {path: new[label] for path, label in one.items()} for name, one in splits.items()}, note


def warn_if_several(labels: set[str]) -> None:
    """Tags come in mixtures: each also stands alone, or beside another. The words of `golden retriever` seldom do."""
    split = {one: _in_cell(re.sub("[;|,]", " ", one), " ") for one in labels}
    uses = collections.Counter(part for parts in split.values() for part in set(parts))
    several = {label: parts for label, parts in split.items() if len(parts) > 1}
    mixtures = [
        label
        for label, parts in several.items()
        if _is_list(label) or re.search("[;|]", label) or labels & set(parts) or all(uses[one] > 1 for one in parts)
    ]
    if mixtures and 2 * len(mixtures) >= len(several):
        console.warning(
            f"Labels such as {min(mixtures)[:_MOST_SHOWN]!r} look like several tags, but each is taken for one class. "
            "To learn the tags, pass --multi_label."
        )
