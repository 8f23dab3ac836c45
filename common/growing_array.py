"""Writes a .npy file row by row, for more rows than memory holds."""

from typing import IO

import numpy as np


class GrowingArray:
    """NumPy pads a header so that the count of rows can grow in place. `file` must be able to seek."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._shape = file, (0, 0)
        self._write_header()

    def _write_header(self) -> None:
        np.lib.format.write_array_header_1_0(self._file, {"descr": "<f4", "fortran_order": False, "shape": self._shape})

    def add(self, row: np.ndarray) -> None:
        self._file.write(row.astype("<f4").tobytes())
        self._shape = self._shape[0] + 1, row.size

    def finish(self) -> None:
        self._file.seek(0)
        self._write_header()
