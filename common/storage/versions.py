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
        self._parent, self._last, self.path = parent, list(last), ""
        files.make_dirs(parent)
        self._scratch = tempfile.TemporaryDirectory(
            prefix=".exporting-", dir=None if files.is_remote(parent) else parent
        )
        self.staging = os.path.join(self._scratch.name, "model")
        os.mkdir(self.staging)

    def __enter__(self) -> "NextVersion":
        return self

    def __exit__(self, error_type: object, *rest: object) -> None:
        with self._scratch:
            if error_type is None:
                (self._upload if files.is_remote(self._parent) else self._rename)()

    def _choose(self) -> None:
        taken = [int(name) for name in files.list_dir(self._parent) if name.isdecimal()]
        self.path = files.join(self._parent, str(max(taken, default=0) + 1))

    def _files(self) -> list[str]:
        found = (os.path.join(parent, name) for parent, _, names in os.walk(self.staging) for name in names)
        return [os.path.relpath(path, self.staging) for path in found]

    def _rename(self) -> None:
        for name in self._files():
            files.sync(os.path.join(self.staging, name))
        while True:
            self._choose()
            try:
                return os.rename(self.staging, self.path)
            except OSError as error:  # Another export may have taken the number.
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise

    def _upload(self) -> None:
        self._choose()
        for name in sorted(self._files(), key=self._rank):
            files.copy(os.path.join(self.staging, name), files.join(self.path, *name.split(os.sep)))

    def _rank(self, name: str) -> int:
        return self._last.index(name) if name in self._last else -1
