"""The peers' side of the benchmarks: timm, torchvision and ONNX Runtime.

It imports nothing of the trainer, so that it can run in an environment that has only the peers. But for `fine_tune`,
each mode takes a turn for each line of input, a count of steps, and prints its rate.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

Work = Callable[[int], object]
_PREDICT_BATCH, _RATE, _EPOCHS_PER_CYCLE, _MOST_CYCLES = 32, 1e-3, 3, 2
_AS_TENSOR = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]


class Photographs:
    """Paths with their labels. An index past the end starts again."""

    def __init__(self, items: Sequence[tuple[str, int]], *steps: Any) -> None:
        self._items, self._transform = items, transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self._items[index % len(self)]
        return self._transform(Image.open(path).convert("RGB")), label


def _jpegs(folder: str) -> list[tuple[str, int]]:
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted((path, 0) for path in paths if path.lower().endswith((".jpg", ".jpeg")))


def _pretrained(flags: argparse.Namespace, **options: Any) -> Any:
    return timm.create_model(f"resnet{flags.depth}.a1_in1k", pretrained=True, **options).eval()


def training(flags: argparse.Namespace) -> Work:
    """The batch is already in memory: the peer is spared the input work that our own figure includes."""
    layout = torch.contiguous_format if flags.mode == "eager" else torch.channels_last
    device, on_gpu = flags.device, flags.device == "cuda"
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(f"resnet{flags.depth}").to(device, memory_format=layout)
    images = torch.randn(flags.batch, 3, flags.size, flags.size).to(device, memory_format=layout)
    labels = torch.arange(flags.batch, device=device) % 1000
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, nesterov=True, weight_decay=1e-4, fused=on_gpu or None)
    forward = torch.compile(model) if flags.mode == "compiled" else model

    def run(steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=on_gpu or flags.precision == "bfloat16"):
                loss = torch.nn.functional.cross_entropy(forward(images), labels)
            loss.backward()
            optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()

    return run


def loading(flags: argparse.Namespace) -> Work:
    """torchvision's usual ImageNet training transform."""
    steps = [transforms.RandomResizedCrop(flags.size), transforms.RandomHorizontalFlip(), *_AS_TENSOR]
    data = Photographs(_jpegs(flags.images), *steps)
    batches = iter(DataLoader(data, flags.batch, sampler=range(10**6), num_workers=flags.workers))
    return lambda count: sum(1 for _ in zip(range(count), batches, strict=False))


def latency(flags: argparse.Namespace) -> Work:
    """One image at a time in ONNX Runtime."""
    import onnxruntime

    model, file, options = _pretrained(flags), io.BytesIO(), onnxruntime.SessionOptions()
    image = torch.randn(1, *model.pretrained_cfg["input_size"])
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (image,), file, input_names=["image"], dynamo=False)
    options.intra_op_num_threads = flags.workers
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow the next contender.
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return lambda count: [session.run(None, {"image": image.numpy()}) for _ in range(count)]


def prediction(flags: argparse.Namespace) -> Work:
    model = _pretrained(flags).to(memory_format=torch.channels_last)
    data = Photographs(
        _jpegs(flags.images), timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    )

    @torch.inference_mode()
    def run(count: int) -> None:
        for images, _ in DataLoader(data, _PREDICT_BATCH, sampler=range(count), num_workers=flags.workers):
            model(images.to(memory_format=torch.channels_last)).softmax(1)

    return run


def fine_tune(flags: argparse.Namespace) -> None:
    """A plain loop over every layer, with AdamW in cycles, up to a validation accuracy. `images` is JSON, by split."""
    started, size = time.perf_counter(), flags.size
    torch.manual_seed(flags.seed)
    with open(flags.images) as file:
        splits = json.load(file)
    crop, flip = transforms.RandomResizedCrop(size, (0.35, 1)), transforms.RandomHorizontalFlip()
    train = DataLoader(
        Photographs(splits["train"], crop, flip, *_AS_TENSOR), flags.batch, True, drop_last=True, num_workers=1
    )
    held = Photographs(
        splits["validation"], transforms.Resize(round(size / 0.95)), transforms.CenterCrop(size), *_AS_TENSOR
    )
    model = _pretrained(flags, num_classes=1 + max(label for _, label in splits["train"]))
    optimizer = torch.optim.AdamW(model.to(memory_format=torch.channels_last).parameters(), _RATE, weight_decay=0.05)
    for epoch in range(_EPOCHS_PER_CYCLE * _MOST_CYCLES):
        if epoch % _EPOCHS_PER_CYCLE == 0:
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, _EPOCHS_PER_CYCLE * len(train))
        model.train()
        for images, labels in train:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images.to(memory_format=torch.channels_last)), labels).backward()
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.inference_mode():
            hits = sum((model(images).argmax(1) == labels).sum() for images, labels in DataLoader(held, flags.batch))
        print(f"timm, epoch {epoch + 1}, {time.perf_counter() - started:.0f} s: {hits / len(held):.4f}", flush=True)
        if hits / len(held) >= flags.target:
            return


def main() -> None:
    works = {"loader": loading, "latency": latency, "predict": prediction}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["eager", "channels_last", "compiled", "fine_tune", *works])
    defaults = {"images": "", "device": "cpu", "depth": 18, "size": 128, "batch": 32, "target": 0.9}
    for name, value in (defaults | {"warmup": 0, "workers": 1, "seed": 0, "precision": "float32"}).items():
        parser.add_argument(f"--{name}", type=type(value), default=value)
    flags = parser.parse_args()
    if flags.mode == "fine_tune":
        return fine_tune(flags)
    run = works.get(flags.mode, training)(flags)
    for line in sys.stdin:
        run(flags.warmup) if flags.warmup else None
        started = time.perf_counter()
        run(int(line))
        print(f"result {int(line) * flags.batch / (time.perf_counter() - started)}", flush=True)
    return None


if __name__ == "__main__":
    main()
