"""Text that people and spreadsheets write: encodings, line lists, CSV, and our own versioned JSON."""

import csv
import io
import json
import math
from collections.abc import Iterable
from typing import Any, TypeVar

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files

T = TypeVar("T")
_MOST_CHAOS = 0.2  # In Windows-1252, which nearly any bytes can be read as. It is charset_normalizer's own limit.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_text(path: str, limit: int | None = None) -> str:
    """Reads UTF-8, UTF-16 with a byte order mark, or Windows-1252, with any line ending."""
    import charset_normalizer  # Late, as msgspec is below: a Predictor on LiteRT works without either.

    try:
        data = files.read_bytes(files.absolute(path), -1 if limit is None else limit + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}") from None
    if limit is not None and len(data) > limit:
        raise UserError(f"{path} is larger than the limit of {limit // 2**20} MiB for this kind of file.")
    # No threshold, and not best(): by plausibility alone, a UTF-8 file with the class "≥5" is read as Windows-1252.
    readings = charset_normalizer.from_bytes(data, threshold=math.inf, cp_isolation=["utf_8", "utf_16", "cp1252"])
    found = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if found is None or "\0" in (text := str(found)) or (found.encoding == "cp1252" and found.chaos > _MOST_CHAOS):
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if found.encoding == "cp1252":
        console.notice(f"{path} is not UTF-8; reading it as Windows-1252.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: str) -> list[str]:
    """Returns a file's lines without surrounding space or blank lines."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_csv(path: str) -> list[tuple[int, list[str]]]:
    """Returns (line number, cells) for each row with content. Commas, semicolons or tabs separate cells."""
    text = read_text(path)
    first = text.lstrip().partition("\n")[0]
    if first.lower().startswith("sep=") and len(first) == 5:  # Excel's hint.
        text = text.replace(first, "", 1)
    try:
        delimiter = csv.Sniffer().sniff(first[:10_000], ",;\t").delimiter
    except csv.Error:
        raise UserError(f"{path} needs columns, with commas, semicolons or tabs between them.") from None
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


def write_json(path: str, version: int, content: Any, indent: int | None = 1, **more: Any) -> None:
    """`content` is a mapping or a dataclass."""
    import msgspec

    document = {"format_version": version, **msgspec.to_builtins(content), **more}
    files.write_text(path, json.dumps(document, indent=indent) + "\n")


def read_json(path: str, newest_version: int, kind: type[T]) -> T:
    """`kind` is dict or a dataclass, whose types are checked."""
    import msgspec

    try:
        content = json.loads(files.read_bytes(path))  # msgspec's own parser refuses file names that are not UTF-8.
        check_version(path, content.get("format_version") if isinstance(content, dict) else None, newest_version)
        return msgspec.convert(content, kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UserError(f"{path} is damaged: {error}") from None


def read_json_if_there(path: str, newest_version: int, kind: type[T]) -> T | None:
    return read_json(path, newest_version, kind) if files.exists(path) else None
