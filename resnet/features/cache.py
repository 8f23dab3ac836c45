"""Features in the user's cache, by the extractor that made them and the image's content."""

import contextlib
import hashlib
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from resnet.common.base import console
from resnet.common.storage import files

FORMAT_VERSION = 1
_SECONDS_TO_WAIT_FOR_OTHERS = 60
_SCHEMA = """
CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, used REAL NOT NULL, size INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB NOT NULL);
"""


def key(extractor: str, image_digest: bytes) -> bytes:
    """Returns the name of one image's features. `extractor` describes the weights and the preprocessing."""
    return hashlib.sha256(extractor.encode() + image_digest).digest()[:16]


class FeatureCache:
    """Several processes may share it. Those used longest ago are dropped once it holds more than `most_bytes`."""

    def __init__(self, connection: sqlite3.Connection, most_bytes: int) -> None:
        self._connection = connection
        self._most_bytes = most_bytes

    def count(self, keys: Sequence[bytes]) -> int:
        """Returns how many of the keys are there."""
        query = "SELECT count(*) FROM features WHERE key = ?"
        return sum(self._connection.execute(query, (key,)).fetchone()[0] for key in keys)

    def read(self, keys: Sequence[bytes]) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the index and the features of each key that is there."""
        with self._connection:
            now = time.time()
            self._connection.executemany("UPDATE features SET used = ? WHERE key = ?", ((now, key) for key in keys))
        for index, key in enumerate(keys):
            row = self._connection.execute("SELECT vector FROM vectors WHERE key = ?", (key,)).fetchone()
            if row is not None:
                yield index, np.frombuffer(row[0], "<f4")

    def write(self, vectors: Mapping[bytes, np.ndarray]) -> None:
        """Returns once they would outlast a kill."""
        if not self._most_bytes:
            return
        with self._connection:
            for key, vector in vectors.items():
                data = vector.astype("<f4").tobytes()
                self._connection.execute("REPLACE INTO features VALUES (?, ?, ?)", (key, time.time(), len(data)))
                self._connection.execute("REPLACE INTO vectors VALUES (?, ?)", (key, data))

    def trim(self) -> None:
        """Drops what is past the limit, and gives its space back to the file system."""
        query = "SELECT key FROM (SELECT key, sum(size) OVER (ORDER BY used DESC, key) AS total FROM features)"
        with self._connection:
            dropped = self._connection.execute(f"{query} WHERE total > ?", (self._most_bytes,)).fetchall()
            self._connection.executemany("DELETE FROM features WHERE key = ?", dropped)
            self._connection.executemany("DELETE FROM vectors WHERE key = ?", dropped)
        self._connection.executescript("PRAGMA incremental_vacuum;")


def _connect(path: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=_SECONDS_TO_WAIT_FOR_OTHERS)
    try:
        connection.executescript(f"PRAGMA auto_vacuum = INCREMENTAL; PRAGMA synchronous = NORMAL; {_SCHEMA}")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


@contextlib.contextmanager
def opened(most_bytes: int) -> Iterator[FeatureCache]:
    """Yields the cache. A file that is no database is replaced, and `most_bytes` of 0 keeps nothing on disk."""
    files.require_writable(files.cache_dir("features"), "the cache")
    path = files.cache_dir("features", f"version-{FORMAT_VERSION}.sqlite") if most_bytes else ":memory:"
    try:
        connection = _connect(path)
    except sqlite3.OperationalError as error:
        raise OSError(f"Cannot open the cache's {path}: {error}.") from None
    except sqlite3.DatabaseError:
        console.warning(f"The cache's {path} is damaged. Its features are computed again.")
        os.remove(path)
        connection = _connect(path)
    with contextlib.closing(connection):
        try:
            yield FeatureCache(connection, most_bytes)
        except sqlite3.DatabaseError as error:
            raise OSError(f"Cannot use the cache's {path}: {error}. Free some space, or delete that file.") from None
