"""--corrections: audit.csv, as a person leaves it. A row relabels its file, or drops it if it suggests no label."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping

from resnet.common.base import console
from resnet.common.base.errors import UserError, did_you_mean, some
from resnet.common.storage import text_files
from resnet.datasets.folders.listing import Listing
from resnet.datasets.labels import names, tags
from resnet.datasets.tables import table_rows

NO_TAG = "(none)"
_FILE, _LABEL, _SUGGESTED = "file", "label", "suggested_label"
_LINES_BEFORE_THE_HEADER = 20


def _plain(text: str) -> str:
    """Without what spreadsheets and keyboards change: letter case, spaces, a slash's direction, a number's zeros."""
    text = " ".join(names.folded(text.encode(errors="backslashreplace").decode()).replace("\\", "/").split())
    return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", text.removeprefix("'"))


class _Lookup:
    """By the exact text, or else by any spelling that fits one alone."""

    def __init__(self, known: Iterable[str]) -> None:
        self._exact, self._alike = dict[str, str](), collections.defaultdict[str, list[str]](list)
        for one in known:
            self._exact[one.encode(errors="backslashreplace").decode()] = one
            self._alike[_plain(one)].append(one)

    def find(self, text: str) -> list[str]:
        found = self._exact.get(text) or self._exact.get(text.removeprefix("'"))
        return [found] if found else self._alike.get(_plain(text), [])


def _rows(path: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Each with its place, for messages."""
    rows = text_files.csv_rows(path, table_rows.MOST_BYTES)
    for _, (_, cells) in zip(range(_LINES_BEFORE_THE_HEADER), rows, strict=False):
        if {_FILE, _SUGGESTED} <= set(header := [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]):
            break
    else:
        raise UserError(f"{path} needs a header with the columns {_FILE} and {_SUGGESTED}, as audit.csv has.")
    if repeated := [name for name in (_FILE, _SUGGESTED) if header.count(name) > 1]:
        raise UserError(f"{path} has two columns named {repeated[0]}.")
    for line, cells in rows:
        if any(cells[len(header) :]) or len(cells) < header.index(_SUGGESTED):
            raise UserError(f"{path}, line {line}: the row has {len(cells)} cells, and the header {len(header)}.")
        yield f"{path}, line {line}", dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


class _Reader:
    def __init__(self, listing: Listing) -> None:
        self._listing, self.labels = listing, {p: one for split in listing.splits.values() for p, one in split.items()}
        self._files, self._classes = _Lookup(self.labels), _Lookup(listing.class_names)
        self._root = _plain(listing.root) + "/"

    def file(self, where: str, cell: str) -> str | None:
        """It may be written from a folder above the images' own."""
        pieces = cell.replace("\\", "/").removeprefix("./").split("/")
        inner = (
            "/".join(pieces[at:])
            for at in range(1, len(pieces))
            if self._root.endswith(_plain("/".join(pieces[:at])) + "/")
        )
        found = next(filter(None, map(self._files.find, (cell, "/".join(pieces), *inner))), [])
        if len(found) > 1:
            raise UserError(f"{where}: {cell!r} may be {' or '.join(found[:3])}. Spell it exactly.")
        return found[0] if found else None

    def _class(self, where: str, cell: str) -> str:
        if len(found := self._classes.find(cell)) != 1:
            known = self._listing.class_names
            raise UserError(f"{where}: {cell!r} is not one of the classes, {some(known)}.{did_you_mean(cell, known)}")
        return found[0]

    def label(self, where: str, cell: str, before: str) -> str:
        pieces = [] if cell.lower() == NO_TAG else list(filter(None, map(str.strip, cell.split(";"))))
        if before.startswith(tags.MARK):
            return tags.joined(self._class(where, piece) for piece in ([cell] if self._classes.find(cell) else pieces))
        return self._class(where, cell)


def read(path: str, listing: Listing) -> Listing:
    """Dropping a file wins over relabelling it. Conversion applies them, once the split is made."""
    reader, dropped, relabelled, missing, count = _Reader(listing), set[str](), dict[str, str](), [], 0
    for where, row in _rows(path):
        count += 1
        if (file := reader.file(where, row[_FILE])) is None:
            missing.append(row[_FILE] or f"nothing at {where}")
        elif not row[_SUGGESTED]:
            dropped.add(file)
        elif relabelled.setdefault(file, label := reader.label(where, row[_SUGGESTED], reader.labels[file])) != label:
            raise UserError(f"{where}: an earlier row gives {file} another label. Delete one of them.")
        if file is not None and row.get(_LABEL) and not reader.labels[file].startswith(tags.MARK):
            meant = (reader.labels[file], relabelled.get(file, ""))
            if _plain(row[_LABEL]) not in map(_plain, meant):
                raise UserError(
                    f"{where}: {_LABEL} is {row[_LABEL]!r}, but the data has {meant[0]!r} for {file}. To relabel it, "
                    f"write the new label under {_SUGGESTED}."
                )
    if missing and len(missing) == count:
        raise UserError(f"No file of {path} is in {listing.root}: {some(missing)}. Is it of other data?")
    if missing:
        console.warning(f"{len(missing):,} rows of {path} name no image of the data, and do nothing: {some(missing)}.")
    changed = {
        file: label for file, label in relabelled.items() if label != reader.labels[file] and file not in dropped
    }
    listing.account.notes.append(
        ("Corrected", f"{len(changed):,} images relabelled and {len(dropped):,} dropped, by {path}")
    )
    return dataclasses.replace(listing, corrections={**changed, **dict.fromkeys(dropped)})


def applied(listing: Listing) -> Mapping[str, dict[str, str]]:
    """The splits. No other image moves to another."""
    splits = {
        name: {path: new for path, label in images.items() if (new := listing.corrections.get(path, label)) is not None}
        for name, images in listing.splits.items()
    }
    if emptied := [name for name, images in splits.items() if not images]:
        raise UserError(
            f"The corrections drop the whole {emptied[0]} split. A row without a suggested_label drops its file."
        )
    return splits
