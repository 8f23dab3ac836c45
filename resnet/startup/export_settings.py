"""The settings of an eval or predict command that names an export in place of a model folder."""

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.config.schema import Scope, Values
from resnet.common.storage import files
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.inference import exports, runners
from resnet.inference.exports import Export
from resnet.inference.formats import FORMATS
from resnet.settings import model_folder
from resnet.settings.model_folder import Saved
from resnet.settings.params import SCHEMA, Params

_HEEDED_DEVICE_SETTINGS = ("eval_batch_size", "predict_batch_size", "num_parallel_calls")
_SHAPE = ("image_size", "resize_mode")


def named_by(params: Params) -> Export | None:
    """The export that model_dir names; or resnet_checkpoint, where model_dir has no checkpoint."""
    wanted = params.export_formats[0] if params.export_formats != SCHEMA.fields["export_formats"].default else None
    is_inference = params.mode in ("eval", "predict")
    if params.model_dir and not files.exists(files.join(params.model_dir, model_folder.FILE_NAME)):
        export = exports.find(params.model_dir, wanted if is_inference else None)
        if export and not is_inference:
            raise UserError(f"{params.model_dir} is an export, which only eval and predict take. Give a model folder.")
        if export:
            return export
    start = params.resnet_checkpoint
    if not start or (params.model_dir and CheckpointFolder(params.model_dir).steps()):
        return None
    if start.lower().endswith(".h5") and params.backbone != SCHEMA.fields["backbone"].default:
        return None  # A Keras application's weights.
    if files.exists(files.join(files.absolute(start), model_folder.FILE_NAME)):
        return None
    export = exports.find(files.absolute(start), wanted if is_inference else None)
    if export and not is_inference and export.format is not FORMATS["keras"]:
        raise UserError(f"{start} is an export, which only eval and predict take. Give the model folder that made it.")
    return export if is_inference else None


def for_export(given: Values, export: Export) -> tuple[Values, Saved]:
    """Returns what is left of `given`, and the export's own settings as if a model folder had them."""

    def is_heeded(name: str) -> bool:
        scope = SCHEMA.fields[name].group.scope
        if scope is Scope.COMMAND:
            return name not in ("checkpoint", "eval_timeout", "calibrate", "reject_unknown", "report_heat_maps")
        return scope is Scope.DATA or name in _HEEDED_DEVICE_SETTINGS

    description, used = runners.describe(export), ("resnet_checkpoint", "export_formats")
    given = {name: value for name, value in given.items() if name not in used and value is not None}
    if ignored := [name for name in given if not is_heeded(name)]:
        console.notice(f"{', '.join(ignored)} {'has' if len(ignored) == 1 else 'have'} no effect on an export.")
    given = {name: value for name, value in given.items() if is_heeded(name)}
    if given.get("model_dir") in (export.path, export.parts()[0]):
        given["model_dir"] = export.folder
    own = SCHEMA.parse(SCHEMA.within({k: v for k, v in description.data.items() if k in SCHEMA.fields}, Scope.DATA))
    derived = SCHEMA.parse({name: description.preprocessing.get(name) for name in _SHAPE}, export.path)
    derived |= {"class_names": description.class_names, "multi_label": description.task.has_tags}
    own.pop("data_dir", None)
    given = ({"eval_split": "test"} if description.folds and given.get("mode") == "eval" else {}) | given
    return given | {"use_tpu": False}, Saved(own, derived, {})
