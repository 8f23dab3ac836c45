"""--corrections: audit.csv, as a person leaves it. A row relabels its file, or drops it if it suggests no label."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator

from resnet.common.base import console
from resnet.common.base.errors import UserError, did_you_mean, short_list
from resnet.common.storage import text_files
from resnet.datasets.folders.listing import Listing
from resnet.datasets.labels import kinds, names, values
from resnet.datasets.labels.values import Label, Labelled, Splits
from resnet.datasets.tables import table_rows

NO_TAG = kinds.NO_TAG  # Part of the table's format, for those who write one.
_FILE = "file"
_LABEL = "label"
_SUGGESTED = "suggested_label"
_LINES_BEFORE_THE_HEADER = 20


def _as_written_in_tables(text: str) -> str:
    """The bytes of a file's name that are not UTF-8 are spelt out."""
    return text.encode(errors="backslashreplace").decode()


def _loose(text: str) -> str:
    """Returns it without what spreadsheets and keyboards change: case, spaces, slashes, a number's zeros."""
    text = names.folded(_as_written_in_tables(text)).replace("\\", "/")
    text = " ".join(text.split()).removeprefix("'")
    return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", text)


class _Lookup:
    def __init__(self, known_names: Iterable[str]) -> None:
        self._by_exact_text: dict[str, str] = {}
        self._by_loose_text: dict[str, list[str]] = collections.defaultdict(list)
        for name in known_names:
            self._by_exact_text[_as_written_in_tables(name)] = name
            self._by_loose_text[_loose(name)].append(name)

    def find(self, text: str) -> list[str]:
        """Returns the name that is spelt exactly so, or else all that are spelt alike."""
        exact = self._by_exact_text.get(text) or self._by_exact_text.get(text.removeprefix("'"))
        return [exact] if exact else self._by_loose_text.get(_loose(text), [])


def _read_header(path: str, rows: table_rows.Rows) -> list[str]:
    for _, cells in itertools.islice(rows, _LINES_BEFORE_THE_HEADER):
        header = [names.column_key(cell) for cell in cells]
        if _FILE in header and _SUGGESTED in header:
            for name in (_FILE, _SUGGESTED):
                if header.count(name) > 1:
                    raise UserError(f"{path} has two columns named {name}.")
            return header
    raise UserError(f"{path} needs a header with the columns {_FILE} and {_SUGGESTED}, as audit.csv has.")


def _rows(path: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields each row's place, for messages, and its cells by column."""
    rows = text_files.csv_rows(path, table_rows.MOST_BYTES)
    header = _read_header(path, rows)
    for line, cells in rows:
        where = f"{path}, line {line}"
        if any(cells[len(header) :]) or len(cells) < header.index(_SUGGESTED):
            raise UserError(f"{where}: the row has {len(cells)} cells, and the header {len(header)}.")
        row = dict.fromkeys(header, "")
        row.update(zip(header, cells, strict=False))
        yield where, row


class _Reader:
    """Gathers what the rows decide."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self.labels = {path: label for images in listing.splits.values() for path, label in images.items()}
        self._files = _Lookup(self.labels)
        self._classes = _Lookup(listing.class_names)
        self._root = _loose(listing.root) + "/"
        self.dropped: set[str] = set()
        self.relabelled: Labelled = {}
        self.unknown_files: list[str] = []

    def add_row(self, where: str, row: dict[str, str]) -> None:
        file = self._file_named(where, row[_FILE])
        if file is None:
            self.unknown_files.append(row[_FILE] or f"nothing at {where}")
            return
        if row[_SUGGESTED]:
            self._relabel(where, file, row[_SUGGESTED])
        else:
            self.dropped.add(file)
        if row.get(_LABEL):
            self._check_present_label(where, file, row[_LABEL])

    def _spellings_of_file(self, cell: str) -> Iterator[str]:
        yield cell
        parts = cell.replace("\\", "/").removeprefix("./").split("/")
        yield "/".join(parts)
        for start in range(1, len(parts)):  # It may be written from a folder above the images' own.
            folders = "/".join(parts[:start])
            if self._root.endswith(_loose(folders) + "/"):
                yield "/".join(parts[start:])

    def _file_named(self, where: str, cell: str) -> str | None:
        for spelling in self._spellings_of_file(cell):
            paths = self._files.find(spelling)
            if len(paths) > 1:
                raise UserError(f"{where}: {cell!r} may be {' or '.join(paths[:3])}. Spell it exactly.")
            if paths:
                return paths[0]
        return None

    def _class_named(self, where: str, text: str) -> str:
        matches = self._classes.find(text)
        if len(matches) != 1:
            known = self._listing.class_names
            raise UserError(
                f"{where}: {text!r} is not one of the classes, {short_list(known)}.{did_you_mean(text, known)}"
            )
        return matches[0]

    def _relabel(self, where: str, file: str, cell: str) -> None:
        label = self._listing.label_kind.from_correction(
            cell,
            is_class=lambda text: bool(self._classes.find(text)),
            class_named=lambda text: self._class_named(where, text),
        )
        if self.relabelled.setdefault(file, label) != label:
            raise UserError(f"{where}: an earlier row gives {file} another label. Delete one of them.")

    def _check_present_label(self, where: str, file: str, cell: str) -> None:
        """An edit in the wrong column would do nothing, or drop the image."""

        def fits(label: Label) -> bool:
            return self._listing.label_kind.fits_correction(label, lambda name: _loose(name) == _loose(cell))

        present = self.labels[file]
        if not fits(present) and not fits(self.relabelled.get(file, present)):
            raise UserError(
                f"{where}: {_LABEL} is {cell!r}, but the data has {values.as_text(present)!r} for {file}. "
                f"To relabel it, write the new label under {_SUGGESTED}."
            )


def read(path: str, listing: Listing) -> Listing:
    """Returns the listing with the table's corrections, which conversion applies once the split is made.

    Dropping a file wins over relabelling it.
    """
    reader = _Reader(listing)
    for where, row in _rows(path):
        reader.add_row(where, row)
    unknown = reader.unknown_files
    if unknown and not reader.dropped and not reader.relabelled:
        raise UserError(f"No file of {path} is in {listing.root}: {short_list(unknown)}. Is it of other data?")
    if unknown:
        console.warning(
            f"{len(unknown):,} rows of {path} name no image of the data, and do nothing: {short_list(unknown)}."
        )
    changed = {
        file: label
        for file, label in reader.relabelled.items()
        if label != reader.labels[file] and file not in reader.dropped
    }
    summary = f"{len(changed):,} images relabelled and {len(reader.dropped):,} dropped, by {path}"
    listing.account.note("Corrected", summary)
    return dataclasses.replace(listing, corrections={**changed, **dict.fromkeys(reader.dropped)})


def corrected_splits(listing: Listing) -> Splits:
    """Returns the splits with the corrections applied. No image moves to another split."""
    splits: Splits = {}
    for name, images in listing.splits.items():
        splits[name] = {}
        for path, label in images.items():
            corrected = listing.corrections.get(path, label)
            if corrected is not None:
                splits[name][path] = corrected
        if not splits[name]:
            raise UserError(
                f"The corrections drop the whole {name} split. A row without a suggested_label drops its file."
            )
    return splits
