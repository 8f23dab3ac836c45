"""Serves an export with TF Serving's REST routes, and a page on which to drop a photograph.

  python tools/serve.py --export_dir=run/export

It is for trying a model: it has no authentication and no TLS.
"""

import dataclasses
import importlib.util
import os
import re
import socket
import sys
import threading
from collections.abc import Sequence

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))

from resnet.common.base import console
from resnet.common.base.errors import UserError, run_command
from resnet.common.config import command_line
from resnet.common.config.schema import Group, Schema, setting
from resnet.common.storage import files
from resnet.images import reading
from resnet.inference.formats import FORMATS


@dataclasses.dataclass(frozen=True)
class Flags(Group):
    export_dir: str = setting("", "A folder of versions, which is watched; or one version, or one of its files.")
    format: str | None = setting(None, "Which of a version's formats.", auto="its first", choices=tuple(FORMATS))
    model_name: str = setting("resnet", "The model's name in the routes.")
    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(8501, "The port. 0 takes a free one.", at_least=0, at_most=65535)
    max_batch_size: int = setting(32, "Most images run at once.", at_least=1)
    max_body_mb: float = setting(64.0, "Most MiB in a request.", above=0)
    max_pixels: int = setting(reading.MAX_PIXELS, "Most pixels in a request's images together.", at_least=1)
    max_images: int = setting(256, "Most images in a request.", at_least=1)
    max_connections: int = setting(128, "Beyond so many, a request gets the status 503.", at_least=2)
    poll_seconds: float = setting(1.0, "Time between looks for a new version.", above=0)


def _listen(flags: Flags) -> socket.socket:
    try:
        return socket.create_server(
            (flags.host, flags.port), family=socket.AF_INET6 if ":" in flags.host else socket.AF_INET
        )
    except OSError as error:
        raise UserError(
            f"Cannot listen on {flags.host}:{flags.port}: {error.strerror}. See --host and --port."
        ) from None


def run(arguments: Sequence[str]) -> None:
    aliases = {"model_base_path": "export_dir", "rest_api_port": "port"}  # TF Serving's own.
    flags = command_line.read_params(arguments, __doc__, Schema(Flags, aliases))
    if not flags.export_dir:
        raise UserError("--export_dir is required. See --help.")
    if not re.fullmatch(r"[\w.-]+", flags.model_name):
        raise UserError("model_name may have letters, digits, dots, dashes and underscores.")
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise UserError('Serving needs starlette and uvicorn. In the checkout, run: pip install ".[serve]"')
    import uvicorn

    from resnet.tools.serving import app, connections, models

    path, stop = files.absolute(flags.export_dir), threading.Event()
    with _listen(flags) as listener:
        served = models.Models(path, flags.format)
        if files.is_dir(path):
            threading.Thread(target=served.watch, args=(flags.poll_seconds, stop), daemon=True).start()
        elif flags.format:
            console.notice("format has no effect on a single file.")
        limits = app.Limits(int(flags.max_body_mb * 2**20), flags.max_pixels, flags.max_images, flags.max_batch_size)
        options = {"log_level": "warning", "limit_concurrency": flags.max_connections, "lifespan": "off"}
        config = uvicorn.Config(app.make(flags.model_name, served, limits), http=connections.Impatient, **options)  # type: ignore[arg-type]
        host = f"[{flags.host}]" if ":" in flags.host else flags.host
        console.info(f"Serving {served.current.runner.export.path} at http://{host}:{listener.getsockname()[1]}/")
        try:
            uvicorn.Server(config).run([listener])
        finally:
            stop.set()


def main() -> None:
    run_command(lambda: run(sys.argv[1:]))


if __name__ == "__main__":
    main()
