"""Reads one override: `a=1,b=2`, YAML, JSON, or the path of a file."""

import re
from typing import Any

from resnet.common.base.errors import UserError
from resnet.common.config import yaml_text
from resnet.common.storage import files

_ASSIGNMENT = re.compile(r"\s*([A-Za-z_][\w.]*)\s*=")
_CLOSERS = {"[": "]", "(": ")"}


def split_on_commas(text: str) -> list[str]:
    """Splits at the commas outside quotes and brackets. A quote or bracket counts only where a value starts."""
    pieces, start, closers, quote, previous = [], 0, list[str](), "", ","
    escaped = False
    for index, character in enumerate(text):
        if quote:
            if character == quote and not escaped:
                quote = ""
            escaped = quote == '"' and character == "\\" and not escaped
        elif character in "'\"" and (previous in "=,[(" or previous == character == "'"):
            quote = character
        elif character in _CLOSERS and previous in "=,[(":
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
    """Strips space, and turns text in quotes into `Quoted`."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        value = yaml_text.parse(text, f"The value {text[:80]}")
        if isinstance(value, str):
            return value
    return text


def _assignments(text: str) -> dict[str, Any]:
    values: dict[str, list[str]] = {}
    name = ""
    for piece in split_on_commas(text):
        if match := _ASSIGNMENT.match(piece):
            name = match.group(1)
            values[name] = [piece[match.end() :]]
        elif piece.strip():  # The rest of a bare list, as in dropblock_groups=3,4.
            values[name].append(piece)
    return {name: unquote(pieces[0]) if len(pieces) == 1 else ",".join(pieces) for name, pieces in values.items()}


def parse(text: str, source: str) -> dict[str, Any]:
    """Returns the names and raw values of an override."""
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
