"""The routes."""

import asyncio
import dataclasses
import importlib.resources
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from PIL import Image
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from resnet.common.base import console, machine
from resnet.images import heat, reading
from resnet.images.reading import BadImageError
from resnet.inference.answers import Runner
from resnet.tools.serving import protocol
from resnet.tools.serving.batching import Batcher
from resnet.tools.serving.models import Models, Version
from resnet.tools.serving.protocol import Predict, RequestError

T = TypeVar("T")
_SECONDS_FOR_A_BODY, _SECONDS_OF_SILENCE = 60, 10
_MOST_PIXELS_AS_THEY_ARE, _SHRUNK_SIDE = 64_000_000, 1024
_PAGE_POLICY = (
    "default-src 'none'; img-src blob:; connect-src 'self'; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


@dataclasses.dataclass(frozen=True)
class Limits:
    """`pixels` is for all the images of a request together."""

    body_bytes: int
    pixels: int
    images: int
    batch: int


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def _as_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return _json({"error": error.detail}, error.status_code)
    if isinstance(error, BadImageError):
        return _json({"error": f"This cannot be classified: {error}."}, 400)
    return _json({"error": str(error)}, error.status if isinstance(error, RequestError) else 400)


def _work(key: tuple[Runner, str], items: list[Any]) -> Sequence[Any]:
    runner, kind = key
    return runner.heat_maps(*zip(*items, strict=True)) if kind == "heat" else runner.run(items, kind == "embed")


class _Service:
    def __init__(self, name: str, models: Models, limits: Limits) -> None:
        self._name, self._models, self._limits = name, models, limits
        self._decoders = ThreadPoolExecutor(machine.cores())
        self._batcher = Batcher(_work, limits.batch)

    def _version(self, request: Request) -> Version:
        version, asked = self._models.current, request.path_params
        if asked["name"] != self._name or str(asked.get("version", version.number)) != version.number:
            raise RequestError(f"Servable not found. This server has {self._name}, version {version.number}.", 404)
        return version

    async def _body(self, request: Request) -> bytes:
        try:
            return await asyncio.wait_for(self._whole_body(request), _SECONDS_FOR_A_BODY)
        except asyncio.TimeoutError:
            text = f"The body did not arrive in {_SECONDS_FOR_A_BODY} s, or paused for {_SECONDS_OF_SILENCE} s."
            raise RequestError(text, 408) from None

    async def _whole_body(self, request: Request) -> bytes:
        limit, body = self._limits.body_bytes, bytearray()
        too_large = RequestError(f"The request is over the limit of {limit / 1e6:.3g} MB (--max_body_mb).", 413)
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        chunks = request.stream()
        while chunk := await asyncio.wait_for(anext(chunks, b""), _SECONDS_OF_SILENCE):
            body += chunk
            if len(body) > limit:
                raise too_large
        return bytes(body)

    def _within_limits(self, images: Iterable[bytes | Image.Image]) -> Iterator[bytes | Image.Image]:
        """A very large image is shrunk here, on one of a few threads: a batch of them would fill the memory."""
        pixels = 0
        for image in images:
            opened = reading.open_header(image) if isinstance(image, bytes) else image
            if (pixels := pixels + opened.width * opened.height) > self._limits.pixels:
                raise BadImageError(f"with it the request is over the limit of {self._limits.pixels:,} pixels")
            yield image if pixels <= _MOST_PIXELS_AS_THEY_ARE else reading.upright_rgb(opened, _SHRUNK_SIDE)

    def _prepare(self, body: bytes, version: Version) -> tuple[Predict, list[Any]]:
        request, prepared = protocol.parse(body, self._limits.images), list[Any]()
        try:
            prepared.extend(map(version.runner.prepare, self._within_limits(request.images)))
        except BadImageError as error:
            raise RequestError(f"Image {len(prepared)}: {error}.") from None
        return dataclasses.replace(request, images=()), prepared

    async def _decoding(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._decoders, function, *arguments)

    async def _run(self, version: Version, work: str, items: Sequence[Any], names_them: bool = True) -> list[Any]:
        results = await self._batcher.submit((version.runner, work), items)
        for index, result in enumerate(results):
            if isinstance(result, BadImageError):
                raise RequestError(f"Image {index}: {result}.") if names_them else result
            if isinstance(result, Exception):
                console.error(f"The model failed: {result}")
                raise RequestError("The model failed. See the server's log.", 500)
        return results

    async def predict(self, http: Request) -> Response:
        version = self._version(http)
        request, prepared = await self._decoding(self._prepare, await self._body(http), version)
        answers = await self._run(version, "embed" if request.signature == "embed" else "classify", prepared)
        return _json(protocol.reply(request, answers, version.runner.description.class_names))

    async def _photograph(self, http: Request, prepare: Callable[[Any], T]) -> T:
        """The page sends a file as it is, since base64 would add a third."""
        body = await self._body(http)
        return await self._decoding(lambda: prepare(next(self._within_limits([body]))))

    async def answer(self, http: Request) -> Response:
        version = self._models.current
        answers = await self._run(version, "classify", [await self._photograph(http, version.runner.prepare)], False)
        names = version.runner.description.class_names
        [found] = protocol.reply(Predict("classify", (), True), answers, names)["predictions"]
        return _json(found | {"names": names, "model": f"{self._name}, version {version.number}"})

    async def heat_map(self, http: Request) -> Response:
        version, index = self._models.current, http.path_params["class_id"]
        if index >= len(version.runner.description.class_names):
            raise RequestError(f"The model has no class {index}.", 404)
        [picture] = await self._run(version, "heat", [(await self._photograph(http, heat.canvas), index)], False)
        picture.save(output := io.BytesIO(), "JPEG", quality=90)
        return Response(output.getvalue(), media_type="image/jpeg")

    async def status(self, http: Request) -> Response:
        failures = {} if "version" in http.path_params else dict(self._models.failures)
        found = [(self._version(http).number, ""), *((number, "It could not be loaded.") for number in failures)]
        return _json({"model_version_status": [protocol.version_status(*one) for one in found]})

    async def metadata(self, http: Request) -> Response:
        version = self._version(http)
        return _json(protocol.metadata(self._name, version.number, version.runner.description, version.embedding_size))

    async def about(self, http: Request) -> Response:
        version = self._models.current
        about = {"name": self._name, "version": version.number, "max_body_bytes": self._limits.body_bytes}
        return _json(about | {"class_names": version.runner.description.class_names})


def make(name: str, models: Models, limits: Limits) -> Starlette:
    service = _Service(name, models, limits)
    page = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    routes = [
        Route("/", lambda request: HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})),
        Route("/about", service.about),
        Route("/page/answer", service.answer, methods=["POST"]),
        Route("/page/heat_map/{class_id:int}", service.heat_map, methods=["POST"]),
    ]
    for model in ("/v1/models/{name}/versions/{version:int}", "/v1/models/{name}"):
        routes += [
            Route(f"{model}:predict", service.predict, methods=["POST"]),
            Route(f"{model}/metadata", service.metadata),
            Route(model, service.status),
        ]
    return Starlette(
        routes=routes,
        exception_handlers=dict.fromkeys((RequestError, BadImageError, HTTPException, ClientDisconnect), _as_error),
    )
