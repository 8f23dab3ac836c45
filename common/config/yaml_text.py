"""Reads YAML into dicts, lists and text, within limits. What a scalar means is left to the setting's type."""

from collections.abc import Iterator
from typing import Any

import yaml

from resnet.common.base.errors import UserError
from resnet.common.storage import text_files

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 20
MAX_VALUES = 500_000  # Counted with aliases expanded.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DATA_TYPES = ("str", "int", "float", "bool", "null", "seq", "map", "python/tuple")
_DATA_TAGS = {f"tag:yaml.org,2002:{name}" for name in _DATA_TYPES}


class Quoted(str):
    """A scalar that was written in quotes, and so is never null and never a list."""


class _Builder:
    """Builds values from parser events, so that a limit stops the reading and no tag is ever constructed."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, tuple[Any, int]] = {}  # Each one's value, and the number of values in it.
        self._count = 0  # Of the values so far.

    def _refuse(self, event: Any, problem: str) -> UserError:
        return UserError(f"{self._source}, line {event.start_mark.line + 1}: {problem}")

    def value(self, event: Any, depth: int) -> Any:
        """Returns the value that starts with `event`, and consumes the rest of its events."""
        count_before = self._count
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._refuse(event, f"*{event.anchor} names no earlier anchor. Quote text that starts with *.")
            result, size = self._anchors[event.anchor]
            self._count += size
        else:
            self._count += 1
            result = self._node(event, depth)
            if event.anchor:
                self._anchors[event.anchor] = (result, self._count - count_before)
        if self._count > MAX_VALUES:
            raise self._refuse(event, f"more than the limit of {MAX_VALUES:,} values.")
        return result

    def _node(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise self._refuse(event, f"nested deeper than the limit of {MAX_DEPTH} levels.")
        if event.tag and event.tag not in _DATA_TAGS:
            raise self._refuse(event, f"the tag {event.tag} is not allowed; write a plain value.")
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.style or str(event.tag).endswith(":str")
            return Quoted(event.value) if is_text else event.value
        if isinstance(event, yaml.SequenceStartEvent):
            return [self.value(item, depth + 1) for item in self._children()]
        return self._mapping(depth)

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}  # From YAML's merge key, <<. The mapping's own keys win over these.
        for key_event in self._children():
            key = self.value(key_event, depth + 1)
            item = self.value(next(self._events), depth + 1)
            if not isinstance(key, str):
                raise self._refuse(key_event, "a key must be a name.")
            if key in mapping:
                raise self._refuse(key_event, f"{key} is given twice.")
            if key == "<<" and isinstance(item, dict):
                merged = item | merged
            else:
                mapping[str(key)] = item
        return merged | mapping

    def _children(self) -> Iterator[Any]:
        """Yields the first event of each item of the open list or mapping."""
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield event


def parse(text: str, source: str) -> Any:
    """Returns the one document in `text`, or None if it is empty."""
    if len(text) > MAX_BYTES:
        raise UserError(f"{source} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    try:
        events = yaml.parse(text, _LOADER)
        builder = _Builder(events, source)
        documents = [builder.value(event, depth=1) for event in events if isinstance(event, yaml.NodeEvent)]
    except (yaml.YAMLError, UnicodeError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{source}{place}: not valid YAML: {getattr(error, 'problem', error)}") from None
    # An empty document, as after a closing ---, reads as an unquoted empty scalar.
    documents = [document for document in documents if document != "" or isinstance(document, Quoted)]
    if len(documents) > 1:
        raise UserError(f"{source} holds {len(documents)} YAML documents; one is expected.")
    return documents[0] if documents else None


def read_mapping(path: str) -> dict[str, Any]:
    """Returns the raw values of a YAML or JSON file by name. An empty file has none."""
    document = parse(text_files.read_text(path, MAX_BYTES), path)
    if document is not None and not isinstance(document, dict):
        raise UserError(f"{path} must hold lines of the form `name: value`.")
    return document or {}


class _Dumper(yaml.SafeDumper):
    """Quotes all but plain words: PyYAML would leave `None` or `a,b` bare, which settings read as null or a list."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        bare = text.isidentifier() and text.isascii() and text.lower() != "none"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if bare else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(tuple, _Dumper.represent_list)


def dump(document: Any) -> str:
    """Returns YAML that keeps the order of the keys, with no line wrapped."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)
