"""Measures timm's training step or torchvision's DataLoader, once for each line of input, and prints the rate.

It imports nothing of the trainer, so that it can run in an environment that has only the peers.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import timm
import torch
from PIL import Image
from torchvision import transforms


def training(arguments: argparse.Namespace) -> Callable[[], object]:
    """The batch is already in memory: the peer is spared the input work that our own figure includes."""
    layout = torch.contiguous_format if arguments.mode == "eager" else torch.channels_last
    device, on_gpu = arguments.device, arguments.device == "cuda"
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(f"resnet{arguments.depth}").to(device, memory_format=layout)
    images = torch.randn(arguments.batch, 3, arguments.size, arguments.size).to(device, memory_format=layout)
    labels = torch.arange(arguments.batch, device=device) % 1000
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, nesterov=True, weight_decay=1e-4, fused=on_gpu or None)
    forward = torch.compile(model) if arguments.mode == "compiled" else model

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            loss = torch.nn.functional.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()

    return step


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


def loading(arguments: argparse.Namespace) -> Callable[[], object]:
    data = Photographs(arguments.images, arguments.size)
    return iter(torch.utils.data.DataLoader(data, arguments.batch, num_workers=arguments.workers)).__next__


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["eager", "channels_last", "compiled", "loader"])
    parser.add_argument("--images")
    parser.add_argument("--device", default="cpu")
    for name in ("depth", "size", "batch", "warmup", "workers"):
        parser.add_argument(f"--{name}", type=int)
    arguments = parser.parse_args()
    step = (loading if arguments.mode == "loader" else training)(arguments)
    for line in sys.stdin:
        for _ in range(arguments.warmup):
            step()
        started = time.perf_counter()
        for _ in range(int(line)):
            step()
        if arguments.device == "cuda":
            torch.cuda.synchronize()
        print(f"result {int(line) * arguments.batch / (time.perf_counter() - started)}", flush=True)


if __name__ == "__main__":
    main()
