"""Typed settings: a dataclass declares them, and raw text is parsed and checked by each field's type."""

import dataclasses
import enum
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from resnet.common import overrides
from resnet.common.errors import UserError, did_you_mean
from resnet.common.yaml_text import Quoted

P = TypeVar("P")
Values = dict[str, Any]

_NULLS = ("", "~", "null", "none")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "t", "y", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "f", "n", "0"), False)
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Scope(enum.Enum):
    """What a setting describes, which decides whether a later run takes it from the model folder."""

    COMMAND = "This command (never saved)"
    DEVICE = "The device (worked out again on every run)"
    DATA = "The data"
    MODEL = "The network (fixed once trained)"
    RECIPE = "The training recipe"


@dataclasses.dataclass(frozen=True)
class Rules:
    """What is known of a setting beside its type. `auto` says how an unset value is worked out."""

    scope: Scope
    help: str
    auto: str = ""
    choices: tuple[Any, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    length: int | None = None
    words: tuple[str, ...] = ()  # Values that would otherwise read as null.
    follows: tuple[str, ...] = ()  # A saved, derived value is worked out again when one of these changes.


def setting(default: Any, scope: Scope, help: str, **rules: Any) -> Any:
    return dataclasses.field(default=default, metadata={"rules": Rules(scope, help, **rules)})


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    kind: type
    is_list: bool
    default: Any
    rules: Rules

    def parse(self, raw: Any) -> Any:
        """Returns the checked value, or None for null, which means "as if never given"."""
        if raw is None or (type(raw) is str and self._is_null(raw)):
            return None
        if not self.is_list:
            return self._scalar(raw)
        if isinstance(raw, str):
            text = raw.strip()
            inner = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
            whole = isinstance(raw, Quoted) and self.kind is str
            pieces = [raw] if whole else [overrides.unquote(piece) for piece in overrides.split_on_commas(inner)]
            raw = [piece for piece in pieces if piece]
        values = tuple(self._scalar(item) for item in (raw if isinstance(raw, list | tuple) else [raw]))
        if self.rules.length not in (None, len(values)):
            raise UserError(f"{self.name} needs {self.rules.length} values, not {len(values)}.")
        return values

    def _is_null(self, text: str) -> bool:
        word = text.strip().lower()
        return word in _NULLS and word not in self.rules.choices and word not in self.rules.words

    def _scalar(self, raw: Any) -> Any:
        try:
            value = self._convert(raw)
        except (ValueError, KeyError, OverflowError):
            shown = "a list or mapping" if isinstance(raw, list | tuple | dict) else repr(str(raw)[:60])
            raise UserError(f"{self.name} must be {_KIND_NAMES[self.kind]}, not {shown}.") from None
        rules = self.rules
        if rules.choices and value not in rules.choices:
            names = [str(choice) for choice in rules.choices]
            hint = did_you_mean(value, names) if self.kind is str else ""
            raise UserError(f"{self.name} must be one of {', '.join(names)}, not {value!r}.{hint}")
        for words, limit, broken in (
            ("at least", rules.at_least, rules.at_least is not None and value < rules.at_least),
            ("above", rules.above, rules.above is not None and value <= rules.above),
            ("at most", rules.at_most, rules.at_most is not None and value > rules.at_most),
            ("below", rules.below, rules.below is not None and value >= rules.below),
        ):
            if broken:
                raise UserError(f"{self.name} must be {words} {limit}, not {value}.")
        return value

    def _convert(self, raw: Any) -> Any:
        if isinstance(raw, list | tuple | dict):
            raise ValueError
        text = "".join(str(raw))  # Plain str, without the Quoted mark.
        if self.kind is str:
            return text.strip().lower() if self.rules.choices else text
        if self.kind is bool:
            return _BOOLEANS[text.strip().lower()]
        number = float(text)
        if not math.isfinite(number) or (self.kind is int and (not number.is_integer() or abs(number) >= 2**53)):
            raise ValueError
        return self.kind(number)


class Schema(Generic[P]):
    """The fields of a settings dataclass, by name."""

    def __init__(self, params_class: type[P], aliases: Mapping[str, str] | None = None) -> None:
        self.params_class = params_class
        self.aliases = dict(aliases or {})
        self.fields: dict[str, Field] = {}
        hints = typing.get_type_hints(params_class)
        for field in dataclasses.fields(typing.cast(Any, params_class)):
            kind = hints[field.name]
            if isinstance(kind, types.UnionType):
                kind = typing.get_args(kind)[0]
            is_list = typing.get_origin(kind) is tuple
            kind = typing.get_args(kind)[0] if is_list else kind
            self.fields[field.name] = Field(field.name, kind, is_list, field.default, field.metadata["rules"])

    def parse(self, raw_values: Mapping[str, Any], source: str = "") -> Values:
        values: Values = {}
        try:
            for spelling, raw in raw_values.items():
                name = self.aliases.get(spelling, spelling)
                if name not in self.fields:
                    raise UserError(f"There is no setting {name[:80]}.{did_you_mean(name[:80], self.fields)}")
                values[name] = self.fields[name].parse(raw)
        except UserError as error:
            raise UserError(f"{source}: {error}" if source else str(error)) from None
        return values

    def within(self, values: Mapping[str, Any], *scopes: Scope) -> Values:
        return {name: value for name, value in values.items() if self.fields[name].rules.scope in scopes}

    def build(self, values: Mapping[str, Any]) -> P:
        return self.params_class(**{name: value for name, value in values.items() if value is not None})


class Settings(Generic[P]):
    """The values of one run: those that the user gave, apart from those that were worked out."""

    def __init__(self, schema: Schema[P], given: Mapping[str, Any], derived: Mapping[str, Any] | None = None) -> None:
        self.schema = schema
        self.given = {name: value for name, value in given.items() if value is not None}
        self.derived = {name: value for name, value in (derived or {}).items() if name not in self.given}

    @property
    def params(self) -> P:
        return self.schema.build(self.derived | self.given)

    def is_set(self, name: str) -> bool:
        return name in self.given or name in self.derived

    def derive(self, **values: Any) -> None:
        """Fills in the settings that have no value yet."""
        self.derived |= {name: value for name, value in values.items() if not self.is_set(name)}

    def force(self, **values: Any) -> None:
        """Replaces values whatever their source. The caller tells the user if one of theirs gives way."""
        for name, value in values.items():
            if self.given.get(name) != value or value is None:
                self.given.pop(name, None)
                self.derived[name] = value
