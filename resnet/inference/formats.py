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
    runner: str  # A key of `runners.RUNNERS`, or empty if only another library runs it.
    writer: str  # MODULE:FUNCTION in `resnet.export`, which takes a path, a Source and `options`.
    extra: str = ""  # The pip extra that installs its packages.
    packages: tuple[str, ...] = ("tensorflow",)  # The first runs it; writing it needs them all.
    options: Mapping[str, object] = dataclasses.field(default_factory=dict)
    tolerance: float = 0.005  # The most that logits and embeddings may differ, as a fraction of their own spread.
    is_int8: bool = False  # It is int8, with ranges from training images.
    is_folder: bool = False  # The version's folder is the export.
    precheck: str = ""  # As `writer`: from a Source without weights, refuses what the format cannot hold.
    describer: str = ""  # As `writer`: replaces the description in a file. A format that rounds needs one.

    @property
    def is_rounded(self) -> bool:
        return self.tolerance > Format.tolerance

    @property
    def can_run(self) -> bool:
        return importlib.util.find_spec(self.packages[0]) is not None

    def require_packages(self, to_write: bool) -> None:
        """Raises UserError if a package is missing that running it needs, or with `to_write`, writing it."""
        needed = self.packages if to_write else self.packages[:1]
        for package in needed:
            if importlib.util.find_spec(package) is None:
                extra = f"[{self.extra}]" if self.extra else ""
                raise UserError(f'{self.file} needs {package}. In the checkout, run: pip install ".{extra}"')


SAVED_MODEL = Format("saved_model.pb", runner="saved_model", writer="saved_model:write", is_folder=True)
_LITERT = Format(
    "model.tflite",
    runner="litert",
    writer="single_files:litert",
    extra="litert",
    packages=("ai_edge_litert",),
    describer="single_files:describe_litert",
)

# The formats that can be written and run here.
FORMATS = {
    "saved_model": SAVED_MODEL,
    "litert": _LITERT,
    "litert_float16": dataclasses.replace(
        _LITERT, file="model_float16.tflite", options={"weights": "float16"}, tolerance=0.05
    ),
    "litert_int8": dataclasses.replace(
        _LITERT, file="model_int8.tflite", options={"weights": "int8"}, tolerance=0.75, is_int8=True
    ),
    "onnx": Format(
        "model.onnx",
        runner="onnx",
        writer="single_files:onnx",
        extra="onnx",
        packages=("onnxruntime", "onnx", "tf2onnx"),
    ),
    "keras": Format(
        "model.h5", runner="keras", writer="single_files:keras", precheck="single_files:require_stock_layers"
    ),
}
# Those that only another library runs.
_WRITE_ONLY = {
    "timm": Format("model.safetensors", runner="", writer="for_timm:write", precheck="for_timm:refuse_what_it_lacks"),
}
WRITTEN = collections.ChainMap(_WRITE_ONLY, FORMATS)
