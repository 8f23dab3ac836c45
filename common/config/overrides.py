"""Reads one override: `a=1,b=2`, YAML, JSON, or the path of a file."""

import re
from typing import Any

from resnet.common.base.errors import UserError
from resnet.common.config import yaml_text
from resnet.common.storage import files

_ASSIGNMENT = re.compile(r"\s*([A-Za-z_][\w.]*)\s*=")
_CLOSERS = {"[": "]", "(": ")"}
_QUOTES = "'\""
_BEFORE_A_VALUE = "=,[("


def split_on_commas(text: str) -> list[str]:
    """Splits at the commas outside quotes and brackets. A quote or bracket counts only where a value starts."""
    pieces = []
    start = 0
    closers: list[str] = []  # Of the brackets that are open, the innermost last.
    quote = ""  # The one that is open.
    escaped = False
    previous = ","  # The last character that was not a space.
    for index, character in enumerate(text):
        starts_value = previous in _BEFORE_A_VALUE
        is_doubled_quote = previous == character == "'"  # YAML's way to write a quote inside single quotes.
        if quote:
            if character == quote and not escaped:
                quote = ""
            escaped = quote == '"' and character == "\\" and not escaped
        elif character in _QUOTES and (starts_value or is_doubled_quote):
            quote = character
        elif character in _CLOSERS and starts_value:
            closers.append(_CLOSERS[character])
        elif closers and character == closers[-1]:
            closers.pop()
        elif character == "," and not closers:
            pieces.append(text[start:index])
            start = index + 1
        if not character.isspace():
            previous = character
    if quote or closers:
        raise UserError(f"Cannot read {text[:80]!r}: a closing {quote or closers[-1]} is missing.")
    return [*pieces, text[start:]]


def unquote(text: str) -> str:
    """Returns the text without surrounding space. Text in quotes is read as YAML reads it, and comes as `Quoted`."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in _QUOTES:
        value = yaml_text.parse(text, f"The value {text[:80]}")
        if isinstance(value, str):
            return value
    return text


def _assignments(text: str) -> dict[str, Any]:
    """Returns the raw values of `a=1,b=2`. The text must start with an assignment."""
    pieces_by_name: dict[str, list[str]] = {}
    name = ""
    for piece in split_on_commas(text):
        if match := _ASSIGNMENT.match(piece):
            name = match.group(1)
            pieces_by_name[name] = [piece[match.end() :]]
        elif piece.strip():  # The rest of a bare list, as in dropblock_groups=3,4.
            pieces_by_name[name].append(piece)
    values = {}
    for name, pieces in pieces_by_name.items():
        values[name] = unquote(pieces[0]) if len(pieces) == 1 else ",".join(pieces)
    return values


def parse(text: str, source: str) -> dict[str, Any]:
    """Returns the raw values of an override by name. `source` is the flag that gave it, for messages."""
    if not text.strip():
        return {}
    if _ASSIGNMENT.match(text):
        return _assignments(text)
    is_inline = text.lstrip().startswith("{") or ": " in text or "\n" in text
    if not is_inline and (text.endswith((".yaml", ".yml", ".json")) or files.exists(text)):
        return yaml_text.read_mapping(text)
    document = yaml_text.parse(text, source)
    if not isinstance(document, dict):
        raise UserError(f"{source}={text[:80]!r} is not `a=1,b=2`, YAML, JSON or the path of a file.")
    return document
