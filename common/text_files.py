"""Text that people and spreadsheets write: encodings, line lists, CSV, and our own versioned JSON."""

import codecs
import csv
import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

from resnet.common import console, files
from resnet.common.errors import UserError

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_text(path: str, limit: int | None = None) -> str:
    """Reads UTF-8, UTF-16 with a byte order mark, or Windows-1252, with any line ending."""
    try:
        data = files.read_bytes(files.absolute(path), -1 if limit is None else limit + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}") from None
    if limit is not None and len(data) > limit:
        raise UserError(f"{path} is larger than the limit of {limit // 2**20} MiB for this kind of file.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
        if "\0" not in text:
            console.notice(f"{path} is not UTF-8; reading it as Windows-1252.")
    if "\0" in text:
        raise UserError(f"{path} is not a text file. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: str) -> list[str]:
    """Returns a file's lines without surrounding space or blank lines."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_csv(path: str) -> list[tuple[int, list[str]]]:
    """Returns (line number, cells) for each row with content. Commas, semicolons or tabs separate cells."""
    text = read_text(path)
    first = text.lstrip().partition("\n")[0]
    if first.lower().startswith("sep=") and len(first) == 5:  # Excel's hint.
        delimiter, text = first[4], text.replace(first, "", 1)
    else:
        delimiter = max(",;\t", key=lambda mark: len(next(csv.reader([first[:10_000]], delimiter=mark), [])))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}") from None
    return [(line, cells) for line, cells in rows if any(cells)]


def csv_line(cells: Iterable[object]) -> str:
    """Formats one row. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    line = io.StringIO()
    safe = [f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in cells]
    csv.writer(line).writerow(safe)
    return line.getvalue().removesuffix("\r\n") + "\n"


def check_version(path: str, found: object, newest: int) -> None:
    if not str(found).isdecimal():
        raise UserError(f"{path} has no valid format_version: it is damaged, or another program wrote it.")
    if int(str(found)) > newest:
        raise NewerFormatError(f"{path} has format version {found}; this release reads up to {newest}. Upgrade it.")


class NewerFormatError(UserError):
    """A later release wrote the file, so it must be neither skipped nor replaced as if damaged."""


def write_json(path: str, version: int, content: Mapping[str, Any], indent: int | None = 1) -> None:
    files.write_text(path, json.dumps({"format_version": version, **content}, indent=indent) + "\n")


def read_json(path: str, newest_version: int) -> dict[str, Any]:
    try:
        content = json.loads(files.read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}") from None
    check_version(path, content.get("format_version") if isinstance(content, dict) else None, newest_version)
    return dict(content)
