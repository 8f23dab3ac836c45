"""Turns a settings schema into absl flags and their help, without importing TensorFlow."""

import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from resnet.common.base.errors import UserError, did_you_mean
from resnet.common.config.schema import Field, Group, P, Schema

_HELP_FLAGS = ("-h", "--help", "-help", "--helpfull", "--helpshort")


def describe(field: Field) -> str:
    """Returns a setting's help, with its choices and its default."""
    rules = field.rules
    text = rules.help
    if rules.choices:
        text += f" One of: {', '.join(map(str, rules.choices))}."
    if rules.auto:
        return f"{text} Default: {rules.auto}."
    if field.default in (None, "", ()):
        return text
    shown = ",".join(map(str, field.default)) if field.is_list else str(field.default)
    return f"{text} Default: {shown.lower() if field.kind is bool else shown}."


def title(group: type[Group]) -> str:
    return f"{(group.__doc__ or '').rstrip('.')} ({group.scope.value})"


def help_text(usage: str, schema: Schema[Any], repeatable: Mapping[str, str], aliases: Mapping[str, str]) -> str:
    width = min(shutil.get_terminal_size().columns, 120)

    def entry(name: str, text: str, boolean: bool = False) -> str:
        older = "".join(f", --{alias}" for alias, target in aliases.items() if target == name)
        wrapped = textwrap.fill(text, width, initial_indent=" " * 6, subsequent_indent=" " * 6)
        return f"  --{'[no]' if boolean else ''}{name}{older}\n{wrapped}"

    lines = [usage.strip(), "", *(entry(name, text) for name, text in repeatable.items())]
    for group, fields in (groups := schema.by_group()).items():
        lines += [f"\n{title(group)}:"] if len(groups) > 1 else []
        lines += [entry(field.name, describe(field), field.kind is bool) for field in fields]
    return "\n".join(lines)


class _TextFlag(flags.Flag):
    """Keeps the text of each use, under the flag's main name. The schema parses it."""

    def __init__(self, spelling: str, target: str, boolean: bool, uses: dict[str, list[str]]) -> None:
        super().__init__(flags.ArgumentParser(), flags.ArgumentSerializer(), spelling, None, "", boolean=boolean)
        self._target, self._uses = target, uses

    def parse(self, argument: Any) -> None:
        self._uses.setdefault(self._target, []).append(str(argument))


def read(
    arguments: Sequence[str],
    usage: str,
    schema: Schema[Any],
    repeatable: Mapping[str, str] | None = None,
    aliases: Mapping[str, str] | None = None,
) -> dict[str, list[str]]:
    """Returns the text of every flag that was used, or prints the help and exits."""
    repeatable, aliases = repeatable or {}, {**schema.aliases, **(aliases or {})}
    if any(argument in _HELP_FLAGS for argument in arguments):
        print(help_text(usage, schema, repeatable, aliases))
        sys.exit(0)
    uses: dict[str, list[str]] = {}
    registry = flags.FlagValues()
    for spelling in [*schema.fields, *repeatable, *aliases]:
        name = aliases.get(spelling, spelling)
        boolean = name in schema.fields and schema.fields[name].kind is bool
        registry[spelling] = _TextFlag(spelling, name, boolean, uses)
    try:
        rest = registry(["", *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        raise UserError(f"There is no flag --{error.flagname}.{did_you_mean(error.flagname, registry)}") from None
    except (flags.Error, ValueError) as error:
        raise UserError(f"{error}. See --help.") from None
    if rest:
        raise UserError(f"Unexpected argument {rest[0]!r}. Write flags as --name=value, and quote a value with spaces.")
    return uses


def read_params(arguments: Sequence[str], usage: str, schema: Schema[P]) -> P:
    """For a command whose settings come from flags alone. The last use of a flag counts."""
    return schema.build(schema.parse({name: texts[-1] for name, texts in read(arguments, usage, schema).items()}))
