"""Runs each kind of export. Only a SavedModel and a Keras file need TensorFlow."""

import contextlib
import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from resnet.common.base import machine, runtime
from resnet.common.base.errors import UserError, short_list
from resnet.common.base.runtime import tf
from resnet.common.storage import files, text_files
from resnet.images import cropping, reading
from resnet.images.reading import BadImageError
from resnet.inference import exports, occlusion
from resnet.inference.answers import Answer, Runner, of_batch
from resnet.inference.exports import DESCRIPTION, Description, Export
from resnet.tasks import kinds

_MOST_DESCRIPTION_BYTES = 2**27
_ARITHMETIC = ("math.multiply", "math.truediv", "math.subtract", "__operators__.add")


class ExportRunner(Runner):
    takes_crops = True

    def __init__(self, export: Export) -> None:
        self.export, self.description = export, describe(export)
        self.preprocessing, self.detects_ood = self.description.preprocessing, self.description.known_from is not None
        self.task = self.description.task
        self._outputs = ["logits", "embeddings", *["familiarity"] * self.detects_ood]

    @staticmethod
    def stored_description(path: str) -> bytes | str:
        raise NotImplementedError

    def prepare(self, image: bytes | Image.Image) -> Any:
        """Raises BadImageError."""
        opened = reading.open_header(image) if isinstance(image, bytes) else image
        return cropping.fitted(reading.upright_rgb(opened), self.description.preprocessing)

    def run(self, prepared: Sequence[Any], embeddings: bool = False) -> Sequence[Answer | BadImageError]:
        logits, features, *familiarity = self.on_pixels(np.asarray(prepared, np.float32))
        return self._as_answers(logits, features if embeddings else None, *familiarity)

    def _as_answers(self, logits: np.ndarray, features: Any, familiarity: Any = None) -> list[Answer]:
        return of_batch(self.task, logits, features, familiarity, self.description.known_from)

    def saliency(self, images: Sequence[Image.Image], classes: Sequence[int]) -> Sequence[np.ndarray]:
        return [occlusion.saliency(self, *pair) for pair in zip(images, classes, strict=True)]

    def on_pixels(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        """The logits and the embeddings of centre crops, and their familiarity where the export has it."""
        raise NotImplementedError


class SavedModel(ExportRunner):
    """Sends encoded images, as a client of TF Serving would."""

    takes_crops = False

    @staticmethod
    def stored_description(path: str) -> bytes | str:
        return files.read_bytes(files.join(path, "assets.extra", DESCRIPTION))

    def __init__(self, export: Export) -> None:
        super().__init__(export)
        with runtime.on_this_cpu():
            self._model = tf.saved_model.load(export.path, tags=["serve"])

    def prepare(self, image: bytes | Image.Image) -> bytes:
        if not isinstance(image, bytes):
            return reading.as_bmp(image)
        opened = reading.open_header(image)
        return image if opened.format in ("JPEG", "MPO", "PNG") else reading.as_bmp(opened)

    def _answers(self, images: Sequence[bytes], embeddings: bool) -> list[Answer]:
        with runtime.on_this_cpu():
            batch, signatures = tf.constant(images), self._model.signatures
            # An export that is older than the signature for both runs the network twice.
            both = ["classify_and_embed"] if "classify_and_embed" in signatures else ["classify", "embed"]
            found = {
                k: v for name in (both if embeddings else ["classify"]) for k, v in signatures[name](batch).items()
            }
        rest = (found[name].numpy() if name in found else None for name in ("embeddings", "familiarity"))
        return self._as_answers(self.task.logits(found["probabilities"].numpy()), *rest)

    def run(self, prepared: Sequence[bytes], embeddings: bool = False) -> Sequence[Answer | BadImageError]:
        try:
            return self._answers(prepared, embeddings)
        except tf.errors.InvalidArgumentError:  # One image that its decoder refuses fails them all.
            if len(prepared) > 1:
                half = len(prepared) // 2
                return [*self.run(prepared[:half], embeddings), *self.run(prepared[half:], embeddings)]
        try:
            return self._answers([reading.as_bmp(reading.open_header(prepared[0]))], embeddings)
        except BadImageError as error:
            return [error]
        except tf.errors.InvalidArgumentError:
            return [BadImageError("the export cannot decode it")]


class LiteRT(ExportRunner):
    """One image at a time: a larger batch is no faster, and each new size would be planned again."""

    @staticmethod
    def stored_description(path: str) -> bytes | str:
        with zipfile.ZipFile(io.BytesIO(files.read_bytes(path))) as archive, archive.open(DESCRIPTION) as file:
            return file.read(_MOST_DESCRIPTION_BYTES)

    def __init__(self, export: Export) -> None:
        super().__init__(export)
        from ai_edge_litert.interpreter import Interpreter

        with runtime.hidden_stderr():  # It announces its delegate.
            interpreter = Interpreter(model_content=files.read_bytes(export.path), num_threads=machine.cores())
            interpreter.allocate_tensors()
        self._interpreter = interpreter
        signature = interpreter.get_signature_runner()
        self._input = signature.get_input_details()["pixels"]["index"]
        self._indices = [signature.get_output_details()[name]["index"] for name in self._outputs]

    def on_pixels(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        rows = []
        for image in pixels:
            self._interpreter.set_tensor(self._input, image[None])
            self._interpreter.invoke()
            rows.append([self._interpreter.get_tensor(index) for index in self._indices])
        return [np.concatenate(column) for column in zip(*rows, strict=True)]


class Onnx(ExportRunner):
    @staticmethod
    def stored_description(path: str) -> bytes | str:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(files.read_bytes(path), options)
        return str(session.get_modelmeta().custom_metadata_map[DESCRIPTION])

    def __init__(self, export: Export) -> None:
        super().__init__(export)
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = machine.cores()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Decoding needs the cores next.
        self._session = onnxruntime.InferenceSession(files.read_bytes(export.path), options, ["CPUExecutionProvider"])

    def on_pixels(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        return list(self._session.run(self._outputs, {"pixels": pixels}))


def foreign_layers(model_config: dict[str, Any]) -> list[str]:
    """The kinds of layer that stock Keras lacks, or that hold code."""
    import tf_keras

    found = []
    for layer in model_config["config"]["layers"]:
        kind = layer["class_name"]
        if kind in ("Functional", "Sequential"):
            found += foreign_layers(layer)
        elif kind == "TFOpLambda":
            found += [] if layer["config"]["function"] in _ARITHMETIC else [layer["config"]["function"]]
        elif (
            kind == "Lambda"
            or layer.get("registered_name")
            or "layer" in layer["config"]
            or not hasattr(tf_keras.layers, kind)
        ):
            found.append(kind)
    return sorted(set(found))


class Keras(ExportRunner):
    @staticmethod
    def stored_description(path: str) -> bytes | str:
        import h5py

        with h5py.File(io.BytesIO(files.read_bytes(path))) as file:
            return str(file.attrs[DESCRIPTION])

    def __init__(self, export: Export) -> None:
        super().__init__(export)
        runtime.tensorflow()
        import h5py
        import tf_keras

        with h5py.File(io.BytesIO(files.read_bytes(export.path))) as file, runtime.on_this_cpu():
            if "model_config" not in file.attrs:
                raise UserError(f"{export.path} has only weights. Give {export.format.file}.")
            if foreign := foreign_layers(json.loads(file.attrs["model_config"])):
                raise UserError(
                    f"{export.path} has layers that no export has, and is not opened: {short_list(foreign)}."
                )
            model = tf_keras.models.load_model(file, compile=False)
        outputs = ("probabilities" if self.description.is_ensemble else "logits", *self._outputs[1:])
        inner = tf_keras.Model(model.input, [model.get_layer(name).output for name in outputs])
        self._forward = tf.function(inner, autograph=False, reduce_retracing=True)

    def on_pixels(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        count, flips = len(pixels), self.description.preprocessing.get("eval_flip")
        if flips or count == 1:  # With variables, oneDNN's convolutions are hundreds of times slower at batch 1.
            pixels = np.concatenate([pixels, pixels[:, :, ::-1]])
        with runtime.on_this_cpu():
            logits, *rest = (output.numpy() for output in self._forward(pixels))
        logits = self.task.logits(logits) if self.description.is_ensemble else logits
        return (logits[:count] + logits[count:]) / 2 if flips else logits[:count], *(one[:count] for one in rest)


@contextlib.contextmanager
def _opening(export: Export, problem: str) -> Iterator[type[ExportRunner]]:
    export.format.require_packages(to_write=False)
    try:
        yield globals()[export.format.runner]
    except (UserError, PermissionError):
        raise
    except Exception as error:  # Each format's library has its own errors.
        raise UserError(f"{export.path} {problem} ({type(error).__name__}: {str(error)[:300]}).") from None


def describe(export: Export) -> Description:
    with _opening(export, "is damaged, or is not an export of this trainer") as runner:
        found = json.loads(runner.stored_description(export.path))
        text_files.check_version(export.path, found.get("format_version"), exports.FORMAT_VERSION)
        split_rule = dict(found.get("data", {}))
        thresholds = [float(value) for value in found.get("thresholds", ())]
        return Description(
            class_names=tuple(map(str, found["class_names"])),
            preprocessing=dict(found["preprocessing"]),
            global_step=int(found["global_step"]),
            data=split_rule,
            task=kinds.selected_by(found.get).with_thresholds(thresholds),
            is_ensemble=bool(found.get("folds")),
            was_corrected=bool(found.get("corrected") or split_rule.get("corrections")),  # Older ones have its path.
            known_from=found.get("known_from"),
        )


def load(export: Export) -> ExportRunner:
    with _opening(export, "cannot be loaded") as runner:
        return runner(export)
