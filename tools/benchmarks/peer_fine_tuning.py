"""A plain timm fine-tuning loop that stops at a validation accuracy: `peer_fine_tuning.py SPLITS.json TARGET SEED`.

ResNet-18 at 128 px, every layer trained, with AdamW in cycles of three epochs. It imports nothing of the trainer.
"""

import json
import sys
import time
from typing import Any

import timm
import torch
from PIL import Image
from torchvision import transforms

_SIZE, _BATCH, _RATE, _EPOCHS_PER_CYCLE, _MOST_CYCLES = 128, 32, 1e-3, 3, 2


class Photographs:
    def __init__(self, items: list[tuple[str, int]], *steps: Any) -> None:
        normalise = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
        self._items, self._transform = items, transforms.Compose([*steps, transforms.ToTensor(), normalise])

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self._items[index]
        return self._transform(Image.open(path).convert("RGB")), label


def main() -> None:
    started, target = time.perf_counter(), float(sys.argv[2])
    torch.manual_seed(int(sys.argv[3]))
    with open(sys.argv[1]) as file:
        splits = json.load(file)
    crop, flip = transforms.RandomResizedCrop(_SIZE, (0.35, 1)), transforms.RandomHorizontalFlip()
    train = torch.utils.data.DataLoader(
        Photographs(splits["train"], crop, flip), _BATCH, True, drop_last=True, num_workers=1
    )
    centre = Photographs(splits["validation"], transforms.Resize(round(_SIZE / 0.95)), transforms.CenterCrop(_SIZE))
    classes = 1 + max(label for _, label in splits["train"])
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)
    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, weight_decay=0.05)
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
            batches = torch.utils.data.DataLoader(centre, _BATCH)
            accuracy = sum((model(images).argmax(1) == labels).sum().item() for images, labels in batches) / len(centre)
        print(f"timm, epoch {epoch + 1}, {time.perf_counter() - started:.0f} s: {accuracy:.4f}", flush=True)
        if accuracy >= target:
            return


if __name__ == "__main__":
    main()
