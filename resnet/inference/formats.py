"""The formats of an export. A row here is all that the settings, the writer, the checks and the runners know of one."""

import collections
import dataclasses
import importlib.util
from collections.abc import Mapping

from resnet.common.base.errors import UserError


@dataclasses.dataclass(frozen=True)
class Format:
    """Code is named, not imported, so that running an export loads neither a writer nor another format's library."""

    file: str
    runner: str  # A class in `runners`, if we can run it.
    writer: str  # MODULE:FUNCTION in `resnet.export`, which takes a path, a Source and `options`.
    extra: str = ""
    packages: tuple[str, ...] = ("tensorflow",)  # The first runs it; writing it needs them all.
    options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    tolerance: float = 0.005  # The most that logits and embeddings may differ, as a share of their own spread.
    is_int8: bool = False  # It is int8, with ranges from training images.
    is_folder: bool = False  # The version's folder is the export.
    precheck: str = ""  # As `writer`: from a Source without weights, refuses what the format cannot hold.

    @property
    def can_run(self) -> bool:
        return importlib.util.find_spec(self.packages[0]) is not None

    def require_packages(self, to_write: bool) -> None:
        for package in self.packages[: None if to_write else 1]:
            if importlib.util.find_spec(package) is None:
                extra = f"[{self.extra}]" if self.extra else ""
                raise UserError(f'{self.file} needs {package}. In the checkout, run: pip install ".{extra}"')


_LITERT = ("LiteRT", "single_files:litert", "litert", ("ai_edge_litert",))
FORMATS = {
    "saved_model": Format("saved_model.pb", "SavedModel", "saved_model:write", is_folder=True),
    "litert": Format("model.tflite", *_LITERT),
    "litert_float16": Format("model_float16.tflite", *_LITERT, {"weights": "float16"}, tolerance=0.05),
    "litert_int8": Format("model_int8.tflite", *_LITERT, {"weights": "int8"}, tolerance=0.75, is_int8=True),
    "onnx": Format("model.onnx", "Onnx", "single_files:onnx", "onnx", ("onnxruntime", "onnx", "tf2onnx")),
    "keras": Format("model.h5", "Keras", "single_files:keras", precheck="single_files:require_stock_layers"),
}
WRITTEN = collections.ChainMap(  # With those that only another library runs.
    {"timm": Format("model.safetensors", "", "for_timm:write", precheck="for_timm:refuse_what_it_lacks")}, FORMATS
)
SAVED_MODEL = FORMATS["saved_model"]
