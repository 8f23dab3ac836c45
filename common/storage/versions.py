"""Numbered folders that appear whole, since a server loads one as soon as it sees it."""

import errno
import os
import tempfile
from collections.abc import Sequence

from resnet.common.storage import files


class NextVersion:
    """Write into `staging`. If the block ends well, that becomes `path`; if not, nothing is left.

    A bucket cannot rename a folder, so there the files named in `last`, which readers look for, are uploaded last.
    """

    def __init__(self, parent: str, last: Sequence[str]) -> None:
        self._parent = parent
        self._last = list(last)
        self.path = ""
        files.make_dirs(parent)
        scratch_parent = None if files.is_remote(parent) else parent  # A rename cannot cross file systems.
        self._scratch = tempfile.TemporaryDirectory(prefix=".exporting-", dir=scratch_parent)
        self.staging = os.path.join(self._scratch.name, "model")
        os.mkdir(self.staging)

    def __enter__(self) -> "NextVersion":
        return self

    def __exit__(self, error_type: object, *rest: object) -> None:
        with self._scratch:
            if error_type is not None:
                return
            if files.is_remote(self._parent):
                self._upload()
            else:
                self._rename()

    def _next_path(self) -> str:
        taken = [int(name) for name in files.list_dir(self._parent) if name.isdecimal()]
        number = max(taken, default=0) + 1
        return files.join(self._parent, str(number))

    def _staged_files(self) -> list[str]:
        """Returns their paths relative to `staging`."""
        paths = []
        for folder, _, names in os.walk(self.staging):
            for name in names:
                paths.append(os.path.relpath(os.path.join(folder, name), self.staging))
        return paths

    def _rename(self) -> None:
        for name in self._staged_files():
            files.sync(os.path.join(self.staging, name))
        while True:
            self.path = self._next_path()
            try:
                os.rename(self.staging, self.path)
                return
            except OSError as error:  # Another export may have taken the number.
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def _upload(self) -> None:
        self.path = self._next_path()
        for name in sorted(self._staged_files(), key=self._upload_order):
            target = files.join(self.path, *name.split(os.sep))
            files.copy(os.path.join(self.staging, name), target)

    def _upload_order(self, name: str) -> int:
        return self._last.index(name) if name in self._last else -1
