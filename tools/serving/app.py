"""The routes."""

import asyncio
import dataclasses
import importlib.resources
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from resnet.common.base import console, machine
from resnet.images import reading
from resnet.images.reading import BadImageError
from resnet.tools.serving import protocol
from resnet.tools.serving.batching import Batcher
from resnet.tools.serving.models import Models, Version
from resnet.tools.serving.protocol import Predict, RequestError

_SECONDS_FOR_A_BODY, _SECONDS_OF_SILENCE = 60, 10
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
    return _json({"error": str(error)}, error.status if isinstance(error, RequestError) else 400)


class _Service:
    def __init__(self, name: str, models: Models, limits: Limits) -> None:
        self._name, self._models, self._limits = name, models, limits
        self._decoders = ThreadPoolExecutor(machine.cores())
        self._batcher = Batcher(lambda key, images: key[0].run(images, key[1]), limits.batch)

    def _version(self, request: Request) -> Version:
        version, asked = self._models.current, request.path_params
        if asked["name"] != self._name or str(asked.get("version", version.number)) != version.number:
            raise RequestError(f"Servable not found. This server has {self._name}, version {version.number}.", 404)
        return version

    async def _body(self, request: Request) -> bytes:
        limit, body = self._limits.body_bytes, bytearray()
        too_large = RequestError(f"The body is over the limit of {limit:,} bytes.", 413)
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        chunks = request.stream()
        while chunk := await asyncio.wait_for(anext(chunks, b""), _SECONDS_OF_SILENCE):
            body += chunk
            if len(body) > limit:
                raise too_large
        return bytes(body)

    def _prepare(self, body: bytes, version: Version) -> tuple[Predict, list[Any]]:
        request, prepared, pixels = protocol.parse(body, self._limits.images), [], 0
        for index, image in enumerate(request.images):
            try:
                width, height = (reading.open_header(image) if isinstance(image, bytes) else image).size
                if (pixels := pixels + width * height) > self._limits.pixels:
                    raise BadImageError(f"with it the request is over the limit of {self._limits.pixels:,} pixels")
                prepared.append(version.runner.prepare(image))
            except BadImageError as error:
                raise RequestError(f"Image {index}: {error}.") from None
        return dataclasses.replace(request, images=()), prepared

    async def predict(self, http: Request) -> Response:
        version = self._version(http)
        try:
            body = await asyncio.wait_for(self._body(http), _SECONDS_FOR_A_BODY)
        except asyncio.TimeoutError:
            text = f"The body did not arrive in {_SECONDS_FOR_A_BODY} s, or paused for {_SECONDS_OF_SILENCE} s."
            raise RequestError(text, 408) from None
        request, prepared = await asyncio.get_running_loop().run_in_executor(
            self._decoders, self._prepare, body, version
        )
        answers = await self._batcher.submit((version.runner, request.signature == "embed"), prepared)
        for index, answer in enumerate(answers):
            if isinstance(answer, BadImageError):
                raise RequestError(f"Image {index}: {answer}.")
            if isinstance(answer, Exception):
                console.error(f"The model failed: {answer}")
                raise RequestError("The model failed. See the server's log.", 500)
        return _json(protocol.reply(request, answers, version.runner.description.class_names))

    async def status(self, http: Request) -> Response:
        failures = {} if "version" in http.path_params else dict(self._models.failures)
        found = [(self._version(http).number, ""), *((number, "It could not be loaded.") for number in failures)]
        return _json({"model_version_status": [protocol.version_status(*one) for one in found]})

    async def metadata(self, http: Request) -> Response:
        version = self._version(http)
        classes, task = len(version.runner.description.class_names), version.runner.description.task
        return _json(protocol.metadata(self._name, version.number, classes, version.embedding_size, task.has_tags))

    async def about(self, http: Request) -> Response:
        version = self._models.current
        return _json(
            {"name": self._name, "version": version.number, "class_names": version.runner.description.class_names}
        )


def make(name: str, models: Models, limits: Limits) -> Starlette:
    service = _Service(name, models, limits)
    page = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    routes = [
        Route("/", lambda request: HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})),
        Route("/about", service.about),
    ]
    for model in ("/v1/models/{name}/versions/{version:int}", "/v1/models/{name}"):
        routes += [
            Route(f"{model}:predict", service.predict, methods=["POST"]),
            Route(f"{model}/metadata", service.metadata),
            Route(model, service.status),
        ]
    return Starlette(
        routes=routes, exception_handlers=dict.fromkeys((RequestError, HTTPException, ClientDisconnect), _as_error)
    )
