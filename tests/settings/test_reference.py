"""docs/reference.md is made from the declarations: `make docs` writes it again."""

import re

from resnet.common.config import command_line
from resnet.settings.params import SCHEMA
from tests import helpers

PATH = helpers.ROOT / "docs" / "reference.md"
HEAD = """# Every setting

Each is a flag (`--name=value`; `--name` or `--noname` for true or false), a key of a recipe and a name in an override.
[Settings](settings.md) has their precedence and syntax. `make docs` writes this page from `resnet/settings/params.py`.
"""
KINDS = {bool: "true or false", int: "whole number", float: "number", str: "text"}


def row(field):
    limits = {
        name.replace("_", " "): getattr(field.declaration, name) for name in ("at_least", "above", "at_most", "below")
    }
    kind = ["list of " * field.is_list + KINDS[field.kind] + "s" * (field.is_list and field.kind is not str)]
    kind += ["or two"] * field.declaration.may_be_pair
    kind += [f"{words} {limit:,}" for words, limit in limits.items() if limit is not None]
    return f"| `{field.name}` | {', '.join(kind)} | {command_line.describe(field)} |\n"


def page():
    table = "\n## {}\n\n| setting | value | meaning |\n|---|---|---|\n"
    groups = SCHEMA.by_group().items()
    return HEAD + "".join(
        table.format(command_line.title(group)) + "".join(map(row, fields)) for group, fields in groups
    )


def test_the_page_is_current():
    assert PATH.read_text() == page(), "Run: make docs"


def test_every_setting_appears_in_a_test():
    words = {word for path in (helpers.ROOT / "tests").rglob("*.py") for word in re.findall(r"\w+", path.read_text())}
    assert SCHEMA.fields.keys() - words == set()


if __name__ == "__main__":
    PATH.write_text(page())
