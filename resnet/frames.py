"""pandas DataFrames in and out of the Estimator. pandas is imported only to make one."""

import hashlib
import itertools
import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from resnet.common.base.errors import UserError, short_list
from resnet.common.storage import files
from resnet.datasets.labels.names import column_key
from resnet.evaluation.prediction_table import PredictionTable
from resnet.images import reading
from resnet.pipeline.predict_input import Item
from resnet.predictor import BadImageError, Prediction, RunnerPredictor
from resnet.settings.params import Given

FOLDER = "tables"
_SPLIT_COLUMNS = ("split", "is_valid", "is_val", "is_validation")
_ROWS_LOOKED_AT = 100


def is_frame(value: object) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def _whole_path(cell: object, data_dir: str) -> object:
    """Returns a path as it is found from data_dir or else from the working folder, and anything else as it is."""
    if not isinstance(cell, str | os.PathLike) or not os.fspath(cell):
        return cell
    path = os.fspath(cell)
    in_data_dir = files.join(data_dir, path)
    return files.absolute(in_data_dir if data_dir and files.exists(in_data_dir) else path)


def file_column(frame: Any, given: Given) -> Any:
    """Returns the column that file_column names, or else the one that names images. Raises UserError."""

    def is_image(cell: object) -> bool:
        path = _whole_path(cell, given.data_dir)
        return isinstance(path, str) and files.exists(path) and not files.is_dir(path) and reading.is_image(path)

    if given.file_column:
        columns = [column for column in frame.columns if column_key(str(column)) == column_key(given.file_column)]
    else:
        columns = [column for column in frame.columns if any(map(is_image, frame[column].head(_ROWS_LOOKED_AT)))]
    if len(columns) != 1:
        which = f"{short_list(columns)} all do" if columns else f"none of {short_list(frame.columns, 12)} does"
        raise UserError(
            f"One column of the DataFrame must name images that are there, but {which}. See file_column and data_dir."
        )
    return columns[0]


def paths_in(frame: Any, given: Given) -> list[Any]:
    """Returns the whole path in each row."""
    return [_whole_path(cell, given.data_dir) for cell in frame[file_column(frame, given)]]


def has_splits(frame: Any) -> bool:
    return any(column_key(str(column)) in _SPLIT_COLUMNS for column in frame.columns)


def _as_json(value: Any) -> object:
    """Returns what JSON has no type for: an array, a set or one of NumPy's scalars; a date; a missing value."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value)
    return None if sys.modules["pandas"].isna(value) else str(value)


def _lines(frame: Any, split: str, given: Given) -> Iterable[str]:
    """Yields the rows as JSON lines. With a `split`, that takes the place of the frame's own."""
    if frame.empty or not frame.columns.is_unique:
        raise UserError("The DataFrame needs rows, and a name of its own for each column.")
    column = file_column(frame, given)
    dropped = [name for name in frame.columns if split and column_key(str(name)) in _SPLIT_COLUMNS]
    others = frame.drop(columns=[column, *dropped]).convert_dtypes()  # A gap makes floats of whole numbers.
    others = others.astype(object).where(others.notna(), None)
    for path, cells in zip(paths_in(frame, given), others.to_numpy().tolist(), strict=True):
        row = {
            str(column): path if isinstance(path, str) else None,
            **dict(zip(map(str, others.columns), cells, strict=True)),
        }
        yield json.dumps(row | ({"split": split} if split else {}), default=_as_json) + "\n"


def write_table(frames: Sequence[tuple[Any, str]], given: Given) -> str:
    """Returns the path of a table of these frames, each with its split or none. Later commands find the data there."""
    if len({frozenset(map(str, frame.columns)) - set(_SPLIT_COLUMNS) for frame, _ in frames}) > 1:
        raise UserError("The two DataFrames must have the same columns.")
    text = "".join(itertools.chain.from_iterable(_lines(frame, split, given) for frame, split in frames))
    is_kept = given.trains and not files.is_remote(given.model_dir)
    folder = files.join(given.model_dir, FOLDER) if is_kept else files.cache_dir(FOLDER)
    path = files.join(folder, f"dataframe-{hashlib.sha256(text.encode()).hexdigest()[:12]}.jsonl")
    if not files.exists(path):
        files.make_dirs(folder)
        files.write_text(path, text)
    return path


def predictions(
    results: Iterable[Prediction | BadImageError], inputs: Any, predictor: RunnerPredictor, given: Given
) -> Any:
    """Returns a DataFrame with the columns of predictions.csv and `error`, and the index of `inputs` if it has one."""
    try:
        import pandas
    except ImportError:
        raise UserError("predict_table needs pandas. Run: pip install pandas") from None
    ood_columns = ["known", "familiarity"] if predictor.detects_ood else []
    table = PredictionTable(given, predictor.task, False, [*ood_columns, "error"], predictor.class_names)
    rows: list[dict[str, object]] = []
    for result in results:
        if isinstance(result, BadImageError):
            rows.append({"file": result.file, "error": str(result)})
            continue
        ood_cells = [result.known, result.familiarity] if ood_columns else []
        cells = table.cells(Item(result.file or ""), result.probabilities, [*ood_cells, None])
        rows.append(dict(zip(table.columns, cells, strict=True)))
    index = inputs.index if isinstance(inputs, pandas.DataFrame | pandas.Series) else None
    frame = pandas.DataFrame(rows, index=index, columns=table.columns)
    whole_numbers = [column for column in table.columns if column.startswith("class_id")]
    return frame.astype(dict.fromkeys(whole_numbers, "Int64") | dict.fromkeys(ood_columns[:1], "boolean"))
