"""Typed settings: a dataclass declares them, and raw text is parsed and checked by each field's type."""

import dataclasses
import enum
import itertools
import math
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from resnet.common.base.errors import UserError, did_you_mean
from resnet.common.config import overrides
from resnet.common.config.yaml_text import Quoted

P = TypeVar("P")
Values = dict[str, Any]

_NULLS = ("", "~", "null", "none")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "t", "y", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "f", "n", "0"), False)
_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Scope(enum.Enum):
    """What a setting describes, which decides whether a later run takes it from the model folder."""

    COMMAND = "never saved"
    DEVICE = "worked out again on every run"
    DATA = "saved"
    MODEL = "fixed once trained"
    RECIPE = "saved, and may change on resuming"


@dataclasses.dataclass(frozen=True)
class Need:
    """Unless this `holds` of the settings, one that needs it has no effect. `otherwise` may name them in braces."""

    holds: Callable[[Any], object]
    otherwise: str


class Group:
    """The base of a dataclass of settings that belong together. Its docstring is their title."""

    scope: ClassVar[Scope] = Scope.COMMAND
    needs: ClassVar[list[Need]] = []


@dataclasses.dataclass(frozen=True)
class Rules:
    """What is known of a setting beside its type. `auto` says how an unset value is worked out."""

    help: str
    auto: str = ""
    choices: Collection[Any] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    length: int | None = None
    may_be_pair: bool = False  # Then 2,3 or 2x3 gives a tuple, and 2,2 gives 2.
    words: tuple[str, ...] = ()  # Values that would otherwise read as null.
    needs: Sequence[Need] = ()
    traits: Collection[enum.Enum] = ()  # Whatever else the program wants to ask of it, through `Schema.having`.
    method: bool = False  # The first lines of a run name it when it is in use.


def setting(default: Any, help: str, **rules: Any) -> Any:
    return dataclasses.field(default=default, metadata={"rules": Rules(help, **rules)})


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    kind: type
    is_list: bool
    default: Any
    rules: Rules
    group: type[Group]

    def parse(self, raw: Any) -> Any:
        """Returns the checked value, or None for null, which means "as if never given"."""
        if raw is None or (type(raw) is str and self._is_null(raw)):
            return None
        if self.rules.may_be_pair:
            return self._one_or_two(raw)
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

    def _one_or_two(self, raw: Any) -> Any:
        pieces = raw if isinstance(raw, list | tuple) else re.split("[,xX×]", str(raw).strip(" []()"))
        if len(pieces) not in (1, 2):
            raise UserError(f"{self.name} needs one value or two, not {len(pieces)}.")
        values = tuple(map(self._scalar, pieces))
        return values[0] if len(set(values)) == 1 else values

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
        groups = {name: base for base in params_class.__mro__ for name in vars(base).get("__annotations__", ())}
        for field in (field for field in dataclasses.fields(typing.cast(Any, params_class)) if field.metadata):
            kind = hints[field.name]
            if isinstance(kind, types.UnionType):
                kind = typing.get_args(kind)[0]
            is_list = typing.get_origin(kind) is tuple
            kind = typing.get_args(kind)[0] if is_list else kind
            rules, group = field.metadata["rules"], groups[field.name]
            self.fields[field.name] = Field(field.name, kind, is_list, field.default, rules, group)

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
        return {name: value for name, value in values.items() if self.fields[name].group.scope in scopes}

    def having(self, trait: enum.Enum) -> list[str]:
        """Returns the names of the settings that are declared with `trait`."""
        return [name for name, field in self.fields.items() if trait in field.rules.traits]

    def in_group(self, group: type[Group]) -> list[str]:
        """Returns the names of a group's settings."""
        return [name for name, field in self.fields.items() if field.group is group]

    def by_group(self) -> dict[type[Group], list[Field]]:
        return {group: list(fields) for group, fields in itertools.groupby(self.fields.values(), lambda one: one.group)}

    def build(self, values: Mapping[str, Any]) -> P:
        return self.params_class(**{name: value for name, value in values.items() if value is not None})
