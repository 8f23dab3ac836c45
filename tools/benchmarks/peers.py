"""The peers' side of the benchmarks: timm, torchvision and ONNX Runtime.

It imports nothing of the trainer, so that it can run in an environment that has only the peers. Except `fine_tune`,
each mode takes a turn for each line of input, a count of steps, and prints its rate.
"""

import argparse
import contextlib
import io
import itertools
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

Work = Callable[[int], object]  # Runs so many steps.

_PREDICT_BATCH_SIZE = 32
_FINE_TUNE_LEARNING_RATE = 1e-3
_EPOCHS_PER_CYCLE = 3
_MAX_CYCLES = 2
_TO_NORMALIZED_TENSOR = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]


class PhotoDataset:
    """Paths with their labels. An index past the end starts again."""

    def __init__(self, items: Sequence[tuple[str, int]], transform_steps: Sequence[Any]) -> None:
        self._items = items
        self._transform = transforms.Compose(transform_steps)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self._items[index % len(self)]
        return self._transform(Image.open(path).convert("RGB")), label


def _find_jpegs(folder: str) -> list[tuple[str, int]]:
    """Returns the path of every JPEG below the folder, with the label 0."""
    items = []
    for parent, _, names in os.walk(folder):
        for name in names:
            if name.lower().endswith((".jpg", ".jpeg")):
                items.append((os.path.join(parent, name), 0))
    return sorted(items)


def _pretrained_model(depth: int, **options: Any) -> Any:
    return timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True, **options).eval()


def training_work(flags: argparse.Namespace) -> Work:
    """The batch is already in memory: the peer is spared the input work that our own figure includes."""
    layout = torch.contiguous_format if flags.mode == "eager" else torch.channels_last
    device = flags.device
    on_gpu = device == "cuda"
    use_bfloat16 = on_gpu or flags.precision == "bfloat16"
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(f"resnet{flags.depth}").to(device, memory_format=layout)
    images = torch.randn(flags.batch, 3, flags.size, flags.size).to(device, memory_format=layout)
    labels = torch.arange(flags.batch, device=device) % 1000
    optimizer = torch.optim.SGD(
        model.parameters(), lr=1e-3, momentum=0.9, nesterov=True, weight_decay=1e-4, fused=True if on_gpu else None
    )
    forward = torch.compile(model) if flags.mode == "compiled" else model

    def train(steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=use_bfloat16):
                loss = torch.nn.functional.cross_entropy(forward(images), labels)
            loss.backward()
            optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()

    return train


def loader_work(flags: argparse.Namespace) -> Work:
    """torchvision's usual ImageNet training transform."""
    augment = [transforms.RandomResizedCrop(flags.size), transforms.RandomHorizontalFlip()]
    dataset = PhotoDataset(_find_jpegs(flags.images), augment + _TO_NORMALIZED_TENSOR)
    batches = iter(DataLoader(dataset, flags.batch, sampler=range(10**6), num_workers=flags.workers))

    def load(num_batches: int) -> None:
        for _ in itertools.islice(batches, num_batches):
            pass

    return load


def latency_work(flags: argparse.Namespace) -> Work:
    """One image at a time in ONNX Runtime."""
    import onnxruntime

    model = _pretrained_model(flags.depth)
    image = torch.randn(1, *model.pretrained_cfg["input_size"])
    onnx_file = io.BytesIO()
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (image,), onnx_file, input_names=["image"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = flags.workers
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow the next contender.
    session = onnxruntime.InferenceSession(onnx_file.getvalue(), options)

    def classify(num_images: int) -> None:
        for _ in range(num_images):
            session.run(None, {"image": image.numpy()})

    return classify


def predict_work(flags: argparse.Namespace) -> Work:
    """From files to probabilities, with timm's own transform."""
    model = _pretrained_model(flags.depth).to(memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    dataset = PhotoDataset(_find_jpegs(flags.images), [transform])

    @torch.inference_mode()
    def predict(num_images: int) -> None:
        for images, _ in DataLoader(dataset, _PREDICT_BATCH_SIZE, sampler=range(num_images), num_workers=flags.workers):
            model(images.to(memory_format=torch.channels_last)).softmax(1)

    return predict


@torch.inference_mode()
def _accuracy(model: Any, dataset: PhotoDataset, batch_size: int) -> float:
    model.eval()
    correct = 0
    for images, labels in DataLoader(dataset, batch_size):
        correct += int((model(images).argmax(1) == labels).sum())
    return correct / len(dataset)


def fine_tune(flags: argparse.Namespace) -> None:
    """Trains every layer, with AdamW in cycles, up to a validation accuracy. `images` is a JSON file of the splits."""
    started = time.perf_counter()
    torch.manual_seed(flags.seed)
    with open(flags.images) as file:
        splits = json.load(file)
    augment = [transforms.RandomResizedCrop(flags.size, scale=(0.35, 1)), transforms.RandomHorizontalFlip()]
    center_crop = [transforms.Resize(round(flags.size / 0.95)), transforms.CenterCrop(flags.size)]
    train_set = PhotoDataset(splits["train"], augment + _TO_NORMALIZED_TENSOR)
    validation_set = PhotoDataset(splits["validation"], center_crop + _TO_NORMALIZED_TENSOR)
    train_loader = DataLoader(train_set, flags.batch, shuffle=True, drop_last=True, num_workers=1)

    num_classes = 1 + max(label for _, label in splits["train"])
    model = _pretrained_model(flags.depth, num_classes=num_classes).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), _FINE_TUNE_LEARNING_RATE, weight_decay=0.05)
    steps_per_cycle = _EPOCHS_PER_CYCLE * len(train_loader)
    for epoch in range(_EPOCHS_PER_CYCLE * _MAX_CYCLES):
        if epoch % _EPOCHS_PER_CYCLE == 0:
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _FINE_TUNE_LEARNING_RATE, steps_per_cycle)
        model.train()
        for images, labels in train_loader:
            optimizer.zero_grad()
            logits = model(images.to(memory_format=torch.channels_last))
            torch.nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            schedule.step()
        accuracy = _accuracy(model, validation_set, flags.batch)
        print(f"timm, epoch {epoch + 1}, {time.perf_counter() - started:.0f} s: {accuracy:.4f}", flush=True)
        if accuracy >= flags.target:
            return


_WORK_BY_MODE = {
    "eager": training_work,
    "channels_last": training_work,
    "compiled": training_work,
    "loader": loader_work,
    "latency": latency_work,
    "predict": predict_work,
}


def _take_turns(flags: argparse.Namespace) -> None:
    work = _WORK_BY_MODE[flags.mode](flags)
    for line in sys.stdin:
        steps = int(line)
        if flags.warmup:
            work(flags.warmup)
        started = time.perf_counter()
        work(steps)
        seconds = time.perf_counter() - started
        print(f"result {steps * flags.batch / seconds}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=[*_WORK_BY_MODE, "fine_tune"])
    parser.add_argument("--images", default="")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--depth", type=int, default=18)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--warmup", type=int, default=0, help="steps before each turn")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", type=float, default=0.9, help="the accuracy at which fine_tune stops")
    flags = parser.parse_args()
    if flags.mode == "fine_tune":
        fine_tune(flags)
    else:
        _take_turns(flags)


if __name__ == "__main__":
    main()
