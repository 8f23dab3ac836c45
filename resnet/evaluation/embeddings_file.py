"""embeddings.npy, written row by row."""

import contextlib
from collections.abc import Iterator
from typing import IO

import numpy as np

from resnet.common.base import console
from resnet.common.storage import files
from resnet.settings.params import Params


class GrowingArray:
    """NumPy pads a .npy file's header, so that the count of rows can grow in place."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._shape = (0, 0)
        self._write_header()

    def _write_header(self) -> None:
        np.lib.format.write_array_header_1_0(self._file, {"descr": "<f4", "fortran_order": False, "shape": self._shape})

    def add(self, row: np.ndarray) -> None:
        self._file.write(row.astype("<f4").tobytes())
        self._shape = (self._shape[0] + 1, row.size)

    def finish(self) -> None:
        self._file.seek(0)
        self._write_header()


@contextlib.contextmanager
def writing(params: Params) -> Iterator[GrowingArray | None]:
    """Yields the array to add rows to, or None without predict_embeddings."""
    path = files.join(params.model_dir, "embeddings.npy")
    if not params.predict_embeddings:
        yield None
        if params.model_dir and files.exists(path):
            console.notice(f"{path} is of an earlier command, and does not match these predictions.")
        return
    with files.replacing(path) as file:
        array = GrowingArray(file)
        yield array
        array.finish()
