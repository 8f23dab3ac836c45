"""Measures timm's training step or torchvision's DataLoader once, and prints the rate as JSON.

It imports nothing of the trainer, so that it can run in an environment that has only the peers.
"""

import argparse
import itertools
import json
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import timm
import torch
from PIL import Image
from torchvision import transforms


def training_rate(arguments: argparse.Namespace) -> float:
    """The batch is already in memory: the peer is spared the input work that our own figure includes."""
    layout = torch.contiguous_format if arguments.mode == "eager" else torch.channels_last
    model = timm.create_model(f"resnet{arguments.depth}").to(memory_format=layout)
    images = torch.randn(arguments.batch, 3, arguments.size, arguments.size).to(memory_format=layout)
    labels = torch.arange(arguments.batch)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, nesterov=True, weight_decay=1e-4)
    forward = torch.compile(model) if arguments.mode == "compiled" else model
    seconds = []
    for _ in range(arguments.warmup + arguments.steps):
        started = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(forward(images), labels).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - started)
    return float(arguments.batch / statistics.median(seconds[arguments.warmup :]))


class Photographs:
    """torchvision's usual ImageNet training transform, over the files of a folder, again and again."""

    def __init__(self, folder: str, size: int) -> None:
        paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
        self._paths = sorted(path for path in paths if path.lower().endswith((".jpg", ".jpeg")))
        self._transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(size),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
            ]
        )

    def __len__(self) -> int:
        return 10**6

    def __getitem__(self, index: int) -> Any:
        return self._transform(Image.open(self._paths[index % len(self._paths)]).convert("RGB"))


def loader_rate(arguments: argparse.Namespace) -> float:
    data = Photographs(arguments.images, arguments.size)
    batches: Iterator[Any] = iter(torch.utils.data.DataLoader(data, arguments.batch, num_workers=arguments.workers))
    sum(1 for _ in itertools.islice(batches, arguments.warmup))
    started = time.perf_counter()
    count = sum(len(batch) for batch in itertools.islice(batches, arguments.steps))
    return count / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["eager", "channels_last", "compiled", "loader"])
    parser.add_argument("--images")
    for name in ("depth", "size", "batch", "warmup", "steps", "workers"):
        parser.add_argument(f"--{name}", type=int)
    arguments = parser.parse_args()
    print(json.dumps(loader_rate(arguments) if arguments.mode == "loader" else training_rate(arguments)))


if __name__ == "__main__":
    main()
