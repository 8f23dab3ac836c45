"""Text that people and spreadsheets write: encodings, line lists, CSV, and our own versioned JSON."""

import contextlib
import csv
import io
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files

T = TypeVar("T")
_BYTES_THAT_TELL, _LINES_THAT_TELL, _LONGEST_LINE, _MOST_BYTES_OF_NAMES = 2**23, 24, 2**24, 2**25
_NOT_TEXT = "is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
# Nearly any bytes can be read as Windows-1252, but Western text has no word without a plain letter, nor these signs.
_NOT_WESTERN = re.compile(
    r"(?<![A-Za-z])[^\0-\x7f\xa0]{2}(?![A-Za-z])|[^\0-\x7f\xa0]{4}|[\u0192\u201a\u02c6\u2030\u2039\u02dc]"
)
_END = "\uffff"
_noticed: set[str] = set()
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _encoding(path: str, start: bytes) -> str:
    import charset_normalizer  # Late, as msgspec is below: a Predictor on LiteRT works without either.

    # No threshold, and not best(): by plausibility alone, a UTF-8 file with the class "≥5" is read as Windows-1252.
    readings = charset_normalizer.from_bytes(start, threshold=math.inf, cp_isolation=["utf_8", "utf_16", "cp1252"])
    found = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if found is None or "\0" in (text := str(found)) or (found.encoding == "cp1252" and _NOT_WESTERN.search(text)):
        raise UserError(f"{path} {_NOT_TEXT}")
    if found.encoding == "cp1252" and path not in _noticed:
        _noticed.add(path)
        console.notice(f"{path} is not UTF-8; reading it as Windows-1252.")
    return "utf-8-sig" if found.encoding == "utf_8" else found.encoding


def lines(path: str, limit: int) -> Iterator[str]:
    """Streams UTF-8, UTF-16 with a byte order mark, or Windows-1252, with any line ending. `limit` is in bytes."""
    try:
        if files.stat(whole := files.absolute(path)).size > limit:
            raise UserError(f"{path} is larger than the limit of {limit // 2**20:,} MiB for this kind of file.")
        with files.open_seekable(whole) as file:
            start = file.read(_BYTES_THAT_TELL)
            encoding = _encoding(path, start.rpartition(b"\n")[0] if (more := file.read(1)) else start)
            source = file if more and file.seek(0) == 0 else io.BytesIO(start)  # A pipe can be read only once.
            text = io.TextIOWrapper(source, encoding)
            while line := text.readline(_LONGEST_LINE):
                if len(line) == _LONGEST_LINE:
                    raise UserError(f"{path} has a line that is longer than the limit of {_LONGEST_LINE // 2**20} MiB.")
                yield line
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}") from None
    except UnicodeError:
        raise UserError(f"{path} {_NOT_TEXT}") from None


def read_text(path: str, limit: int) -> str:
    return "".join(lines(path, limit))


def read_lines(path: str) -> list[str]:
    """A list of classes, without surrounding space or blank lines."""
    return list(filter(None, map(str.strip, lines(path, _MOST_BYTES_OF_NAMES))))


def _delimiter(path: str, first_lines: list[str]) -> str:
    """A title has none or another, so the lines are tried from ever further down."""
    filled = [line[:2000] for line in first_lines if line.strip()]
    for delimiters, start in itertools.product((",;\t|", " "), range(len(filled))):
        with contextlib.suppress(csv.Error):
            return csv.Sniffer().sniff("".join(filled[start:]).replace("'", ""), delimiters).delimiter
    raise UserError(f"{path} needs columns, with commas, semicolons or tabs between them.")


def csv_rows(path: str, limit: int) -> Iterator[tuple[int, list[str]]]:
    """Streams (line number, cells) for each row with content."""
    first = list(itertools.islice(stream := lines(path, limit), _LINES_THAT_TELL))
    first = ["\n" if re.fullmatch(r'"?sep=."?\n', line, re.IGNORECASE) else line for line in first]  # Excel's hint.
    delimiter, line, cells = _delimiter(path, first) if "".join(first).strip() else ",", 1, [""]
    # The last line of all is a row by itself, unless a quote is still open.
    reader = csv.reader(itertools.chain(first, stream, [_END]), delimiter=delimiter, skipinitialspace=True)
    with contextlib.suppress(csv.Error):  # A cell that goes on and on.
        for cells in reader:
            if cells and cells[-1].endswith(_END):
                break
            if any(stripped := [cell.strip() for cell in cells]):
                yield line, stripped
            line = reader.line_num + 1
    if cells != [_END]:
        raise UserError(f'{path}, line {line}: a quote (") opens here and is never closed, or a cell is far too long.')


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
