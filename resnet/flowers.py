"""Downloads TensorFlow's flower_photos set (CC BY 2.0; its LICENSE.txt credits each photographer)."""

import hashlib
import http.client
import os
import shutil
import tarfile
import tempfile
import urllib.request

import filelock

from resnet.common import console, files
from resnet.common.errors import UserError

URL = "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz"
SIZE = 228_813_984
SHA256 = "4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c"
_FOLDER = "flower_photos"
_TIMEOUT_SECONDS = 30


def _download(target: str) -> None:
    digest, size = hashlib.sha256(), 0
    console.info(f"Downloading {URL} ({SIZE / 1e6:.0f} MB), once.")
    try:
        with (
            urllib.request.urlopen(URL, timeout=_TIMEOUT_SECONDS) as response,
            open(target, "wb") as file,
            console.Progress("Downloading", SIZE, "bytes") as progress,
        ):
            while size <= SIZE and (block := response.read(2**20)):
                file.write(block)
                digest.update(block)
                size += len(block)
                progress.advance(len(block))
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"Cannot download {URL}: {error}. Fetch and unpack it, then give it as --data_dir.") from None
    if digest.hexdigest() != SHA256:
        raise UserError(f"The download of {URL} has the wrong checksum ({size:,} of {SIZE:,} bytes). Try again.")


def folder() -> str:
    """Returns the folder of photographs by class, downloading it the first time."""
    path = files.cache_dir(_FOLDER)
    files.make_dirs(files.cache_dir())
    with filelock.FileLock(f"{path}.lock"):
        if not os.path.isdir(path):
            with tempfile.TemporaryDirectory(dir=files.cache_dir()) as staging:
                archive = os.path.join(staging, "archive.tgz")
                _download(archive)
                with tarfile.open(archive) as tar:
                    tar.extractall(staging, filter="data")
                shutil.move(os.path.join(staging, _FOLDER), path)
    return path
