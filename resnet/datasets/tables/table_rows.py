"""The one reader of tables: CSV and its kin, JSON lines and Parquet, each as a stream of rows of text."""

import importlib.util
import itertools
import json
from collections.abc import Iterator
from typing import Any

from resnet.common.base.errors import UserError
from resnet.common.storage import files, text_files

MOST_BYTES = 2**30  # ImageNet-21k's 14 million rows take about 600 MB.
EXTENSIONS = (".csv", ".tsv", ".txt", ".jsonl", ".parquet")
Rows = Iterator[tuple[int, list[str]]]  # With the number of each one's line.
_LINES_FOR_THE_KEYS = 100


def _cell(value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        return _cell(value[0])
    return (
        ""
        if value is None
        else value.strip()
        if isinstance(value, str)
        else json.dumps(value, default=str, ensure_ascii=False)
    )


def _json_lines(path: str) -> Rows:
    def objects() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(text_files.lines(path, MOST_BYTES), 1):
            try:
                if line.strip():
                    yield number, dict(json.loads(line).items())
            except (ValueError, AttributeError, RecursionError):
                raise UserError(f"{path}, line {number}: this is not one JSON object.") from None

    first = list(itertools.islice(found := objects(), _LINES_FOR_THE_KEYS))
    keys = list(dict.fromkeys(key for _, one in first for key in one))
    yield 0, keys
    yield from ((number, [_cell(one.get(key)) for key in keys]) for number, one in itertools.chain(first, found))


def parquet_batches(path: str, columns: list[str] | None = None, rows: int = 4096) -> Iterator[Any]:
    """The schema first, and then batches of rows."""
    if importlib.util.find_spec("pyarrow") is None:
        raise UserError(f'Reading {path} needs pyarrow. In the checkout, run: pip install ".[parquet]"')
    import pyarrow.parquet

    try:
        with files.open_seekable(path) as file:
            table = pyarrow.parquet.ParquetFile(file)
            yield table.schema_arrow
            yield from table.iter_batches(rows, columns=columns)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, or not a Parquet file: {str(error)[:200]}") from None


def _parquet(path: str, columns: list[str] | None) -> Rows:
    schema = next(batches := parquet_batches(path, columns))
    yield 0, (columns := columns or list(schema.names))
    # Hugging Face stores class ids, with their names in the schema, and -1 for no label.
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    features = {key: one[0] if isinstance(one, list) else one.get("feature", one) for key, one in features.items()}
    named = {key: dict(enumerate(one["names"])) for key, one in features.items() if "names" in one}

    def by_name(key: str, value: Any) -> Any:
        return [by_name(key, one) for one in value] if isinstance(value, list) else named[key].get(value)

    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield number, [_cell(by_name(key, row[key]) if key in named else row[key]) for key in columns]


def read(path: str, columns: list[str] | None = None) -> Rows:
    """JSON lines and Parquet begin with a row of their keys. `columns` picks among a Parquet file's."""
    if path.lower().endswith(".parquet"):
        return _parquet(path, columns)
    return _json_lines(path) if path.lower().endswith(".jsonl") else text_files.csv_rows(path, MOST_BYTES)
