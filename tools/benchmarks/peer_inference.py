"""Measures timm's model once for each line of input, a count: `peer_inference.py KIND NAME CORES [IMAGES]`.

KIND is `onnx`, for one image at a time in ONNX Runtime; or `folder`, for the files of IMAGES through a DataLoader.
It imports nothing of the trainer.
"""

import contextlib
import io
import os
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import onnxruntime
import timm
import torch
from PIL import Image

_BATCH = 32


def _onnx(model: Any, cores: int) -> Callable[[int], object]:
    image, file = torch.randn(1, *model.pretrained_cfg["input_size"]), io.BytesIO()
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (image,), file, input_names=["image"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow the next contender.
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return lambda count: [session.run(None, {"image": image.numpy()}) for _ in range(count)]


class Photographs:
    def __init__(self, folder: str, transform: Any) -> None:
        paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
        self._paths, self._transform = sorted(p for p in paths if p.lower().endswith((".jpg", ".jpeg"))), transform

    def __getitem__(self, index: int) -> Any:
        return self._transform(Image.open(self._paths[index % len(self._paths)]).convert("RGB"))


def _folder(model: Any, cores: int, folder: str) -> Callable[[int], object]:
    data = Photographs(folder, timm.data.create_transform(**timm.data.resolve_data_config({}, model=model)))
    model = model.to(memory_format=torch.channels_last)

    @torch.inference_mode()
    def run(count: int) -> None:
        for images in torch.utils.data.DataLoader(data, _BATCH, sampler=range(count), num_workers=cores):
            model(images.to(memory_format=torch.channels_last)).softmax(1)

    return run


def main() -> None:
    kind, name, cores, *rest = sys.argv[1:]
    model = timm.create_model(name, pretrained=True).eval()
    run = _onnx(model, int(cores)) if kind == "onnx" else _folder(model, int(cores), *rest)
    for line in sys.stdin:
        started = time.perf_counter()
        run(int(line))
        print(f"result {int(line) / (time.perf_counter() - started)}", flush=True)


if __name__ == "__main__":
    main()
