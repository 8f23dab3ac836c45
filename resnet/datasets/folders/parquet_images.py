"""Hugging Face's Parquet files, which hold the images themselves. An image's path is its file's, and its row."""

import os
from collections.abc import Iterator, Sequence

from resnet.common.base.errors import UserError, some
from resnet.datasets.inventory import Account, Tree
from resnet.datasets.labels import names
from resnet.datasets.labels.hints import Hints
from resnet.datasets.tables import table_columns, table_rows
from resnet.datasets.tables.label_files import NO_LABEL, Entry


def _image_columns(path: str) -> tuple[list[str], list[str]]:
    """Those that hold bytes, alone or under the key `bytes`; and the others."""
    schema = next(table_rows.parquet_batches(path))
    images = [field.name for field in schema if "binary" in str(field.type) and "list" not in str(field.type)]
    return images, [name for name in schema.names if name not in images]


def find(tree: Tree) -> list[str]:
    found = (path for path in tree.others if path.lower().endswith(".parquet"))
    return [path for path in found if _image_columns(tree.path(path))[0]]


def _image_column(path: str, hints: Hints) -> str:
    found, _ = _image_columns(path)
    if len(chosen := [name for name in found if hints.file_column in ("", name)]) != 1:
        raise UserError(f"{path} has images in {some(found)}. Give one of them as --file_column.")
    return chosen[0]


def labels(tree: Tree, inner: str, hints: Hints, account: Account) -> Iterator[Entry]:
    path = tree.path(inner)
    image, others = _image_column(path, hints), _image_columns(path)[1]
    if not others:
        raise UserError(f"{path} has images, but no column of labels.")
    (_, header), *rows = table_rows.read(path, others)
    columns = table_columns.columns_of(path, header, [cells for _, cells in rows[:200]], None, hints)
    own = next(filter(None, (names.split_in(part)[0] for part in reversed(inner.split("/")))), "")
    if (note := ("Table", f"image from {image}, {columns.describe()}")) not in account.notes:
        account.notes.append(note)
    for number, cells in rows:
        if label := columns.label_of(cells, where := f"{path}, row {number}"):
            yield Entry(f"{inner}/{number}", label, columns.split_of(cells, where) or own, "", columns.group_of(cells))
        else:
            account.leave(NO_LABEL, [f"{inner}:{number}"])


def unpack(tree: Tree, inners: Sequence[str], hints: Hints, target: str) -> None:
    """Conversion reads the images in a shuffled order, which Parquet's row groups are too large for."""
    for inner in inners:
        os.makedirs(os.path.join(target, inner))
        column = _image_column(tree.path(inner), hints)
        next(batches := table_rows.parquet_batches(tree.path(inner), [column], rows=64))
        for number, cell in enumerate((cell for batch in batches for cell in batch.column(0).to_pylist()), 1):
            with open(os.path.join(target, inner, str(number)), "wb") as file:
                file.write((cell.get("bytes") if isinstance(cell, dict) else cell) or b"")
