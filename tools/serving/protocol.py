"""The bodies of TF Serving's REST API."""

import base64
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from resnet.inference.answers import Answer
from resnet.inference.exports import Description

INPUTS = {"serving_default": "input", "classify": "input", "classify_pixels": "pixels", "embed": "input"}


class RequestError(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclasses.dataclass(frozen=True)
class Predict:
    signature: str
    images: Sequence[bytes | Image.Image]
    in_rows: bool


def _encoded(value: Any) -> bytes:
    if not (isinstance(value, dict) and isinstance(value.get("b64"), str)):
        raise ValueError('it must be {"b64": "..."}')
    text = "".join(value["b64"].split()).replace("-", "+").replace("_", "/")
    return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)


def _pixels(value: Any) -> Image.Image:
    pixels = np.array(value)
    if pixels.dtype.kind not in "iu" or pixels.shape[2:] != (3,) or pixels.min() < 0 or pixels.max() > 255:
        raise ValueError("it must be whole numbers from 0 to 255, as [height][width][3]")
    return Image.fromarray(pixels.astype(np.uint8))


def parse(body: bytes, most_images: int) -> Predict:
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not JSON: {error}") from None
    if not isinstance(content, dict) or ("instances" in content) == ("inputs" in content):
        raise RequestError("The body must be an object with either 'instances' or 'inputs'.")
    signature = content.get("signature_name") or "serving_default"
    if not isinstance(signature, str) or signature not in INPUTS:
        raise RequestError(f"signature_name must be one of {', '.join(INPUTS)}.")

    def unnamed(value: Any) -> Any:
        return value.get(INPUTS[signature], value) if isinstance(value, dict) else value

    values = unnamed(content["inputs"]) if "inputs" in content else content["instances"]
    if not (isinstance(values, list) and values):
        raise RequestError(f"Give a list of one image or more for the input '{INPUTS[signature]}'.")
    if len(values) > most_images:
        raise RequestError(f"A request may have {most_images} images at most.", 413)
    images: list[bytes | Image.Image] = []
    for index, value in enumerate(map(unnamed, values)):
        try:
            images.append(_pixels(value) if signature == "classify_pixels" else _encoded(value))
        except (ValueError, OverflowError) as error:
            raise RequestError(f"Image {index}: {error}.") from None
    return Predict(signature, images, "instances" in content)


def reply(request: Predict, answers: Sequence[Answer], names: Sequence[str]) -> dict[str, Any]:
    """As in TF Serving, the one output of `embed` goes without its name."""
    if request.signature == "embed":
        return {
            "predictions" if request.in_rows else "outputs": [np.asarray(one.embedding).tolist() for one in answers]
        }
    classes = [int(answer.logits.argmax()) for answer in answers]
    columns: dict[str, list[Any]] = {"classes": classes, "class_names": [names[index] for index in classes]}
    columns["probabilities"] = [answer.probabilities.round(9).tolist() for answer in answers]
    decisions = answers[0].task.decisions(np.array([answer.probabilities for answer in answers]))
    columns |= {name: values.tolist() for name, values in decisions.items()}
    if answers[0].known is not None:
        columns |= {"known": [one.known for one in answers], "familiarity": [one.familiarity for one in answers]}
    if not request.in_rows:
        return {"outputs": columns}
    return {"predictions": [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]}


def version_status(number: str, failure: str = "") -> dict[str, Any]:
    status = {"error_code": "UNKNOWN" if failure else "OK", "error_message": failure}
    return {"version": number, "state": "END" if failure else "AVAILABLE", "status": status}


def metadata(name: str, number: str, description: Description, embedding_size: int) -> dict[str, Any]:
    classes = len(description.class_names)

    def tensor(key: str, dtype: str, *sizes: int) -> dict[str, Any]:
        shape = {"dim": [{"size": str(size), "name": ""} for size in (-1, *sizes)], "unknown_rank": False}
        return {key: {"dtype": f"DT_{dtype}", "tensor_shape": shape, "name": f"{key}:0"}}

    answers = tensor("classes", "INT64") | tensor("probabilities", "FLOAT", classes) | tensor("class_names", "STRING")
    for output in description.task.extra_outputs:
        answers |= tensor(output, "BOOL", classes)
    answers |= {} if description.known_from is None else tensor("known", "BOOL") | tensor("familiarity", "FLOAT")
    signatures = {
        signature: {
            "inputs": tensor(key, "STRING") if key == "input" else tensor(key, "UINT8", -1, -1, 3),
            "outputs": tensor("embeddings", "FLOAT", embedding_size) if signature == "embed" else answers,
            "method_name": "tensorflow/serving/predict",
        }
        for signature, key in INPUTS.items()
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": number},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }
