"""Labels that come in a file: a CSV table, or ImageNet's list with one line per image."""

import posixpath
from collections.abc import Sequence

from resnet.common.base.errors import UserError
from resnet.common.storage import text_files
from resnet.datasets.splitting import SPLIT_NAMES
from resnet.images import reading

_FILE_COLUMNS = ("file", "filename", "file_name", "path", "filepath", "image_path", "image", "image_id", "id")
_LABEL_COLUMNS = ("label", "class", "class_name", "category", "labels", "target")


def read_label_list(path: str, images: Sequence[str], folder: str) -> dict[str, str]:
    labels = text_files.read_lines(path)
    if len(labels) != len(images):
        raise UserError(
            f"{path} has {len(labels):,} labels but {folder} has {len(images):,} images. "
            "It needs one line for each image, in the order of their names."
        )
    return dict(zip(sorted(images), labels, strict=True))


def _columns(path: str, first_row: Sequence[str]) -> tuple[int, int, int | None, bool]:
    """Returns the columns of the file, the label and the split, and whether the row is a header."""
    header = [cell.lower().replace(" ", "_") for cell in first_row]
    file_column, label_column = (
        next((header.index(name) for name in names if name in header), None)
        for names in (_FILE_COLUMNS, _LABEL_COLUMNS)
    )
    if file_column is not None and label_column is not None:
        return file_column, label_column, header.index("split") if "split" in header else None, True
    if file_column is None and len(header) >= 2 and "." in header[0]:
        return 0, 1, None, False
    raise UserError(f"{path} needs columns named file and label (and perhaps split), not {', '.join(first_row)[:80]}.")


def read_csv(path: str, root: str) -> dict[str, dict[str, str]]:
    """Returns each split's images with their labels; without a split column, all come under the empty name."""
    rows = text_files.read_csv(path)
    if not rows:
        raise UserError(f"{path} is empty.")
    file_column, label_column, split_column, has_header = _columns(path, rows[0][1])
    found = set(reading.walk(root))
    by_stem = {posixpath.splitext(image)[0]: image for image in sorted(found)}  # Kaggle's tables omit the extension.
    splits: dict[str, dict[str, str]] = {}
    seen: dict[str, tuple[str, str]] = {}
    for line, cells in rows[has_header:]:
        if any(cells[len(rows[0][1]) :]):
            raise UserError(f"{path}, line {line}: more cells than the first row has. Quote a name that has a comma.")
        image, label, split = (
            cells[column] if column is not None and column < len(cells) else ""
            for column in (file_column, label_column, split_column)
        )
        if not (image and label):
            raise UserError(f"{path}, line {line}: the {'label' if image else 'file'} is missing.")
        if split_column is not None and split.lower() not in SPLIT_NAMES:
            raise UserError(f"{path}, line {line}: the split must be train, validation or test, not {split!r}.")
        if image not in found:
            image = posixpath.normpath(image.replace("\\", "/"))
            image = image if image in found else by_stem.get(image, image)
        split = SPLIT_NAMES.get(split.lower(), "")
        if seen.setdefault(image, (label, split)) != (label, split):
            raise UserError(f"{path}, line {line}: {image} was already listed with another label or split.")
        splits.setdefault(split, {})[image] = label
    return splits
