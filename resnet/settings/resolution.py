"""From what was given and what is known, to the settings in force. It reads and prints nothing."""

import collections
import dataclasses
from collections.abc import Iterator

from resnet.common.base.errors import UserError
from resnet.common.config.schema import Scope, Values
from resnet.settings import device_rules, model_folder, recipe_rules
from resnet.settings.draft import Draft, Facts
from resnet.settings.model_folder import Saved
from resnet.settings.params import SCHEMA, Params

RULES = [recipe_rules.FOLDER_RULES, recipe_rules.DATA_RULES, recipe_rules.TRAINING_RULES]
RULES += [device_rules.RULES, device_rules.TRAINING_RULES]


@dataclasses.dataclass(frozen=True)
class Settings:
    """`given` is by this command or the folder's earlier ones."""

    params: Params
    given: Values
    derived: Values
    notices: tuple[str, ...] = ()
    changes: tuple[str, ...] = ()  # From what the model folder's checkpoints were trained with.

    def as_saved(self) -> Saved:
        """What was taken over from a folder's defaults is still a default."""
        fields, others = SCHEMA.fields, {name: getattr(self.params, name) for name in SCHEMA.fields}
        derived = {n: v for n, v in self.derived.items() if fields[n].rules.auto or v != fields[n].default}
        return Saved(self.given, derived, {n: v for n, v in others.items() if n not in derived and n not in self.given})


def _refuse_another_network(given: Values, saved: Saved) -> None:
    before = vars(SCHEMA.build(saved.in_force))
    conflicts = [
        f"{name} is {before[name]} there, not {value}"
        for name, value in SCHEMA.within(given, Scope.MODEL).items()
        if name != "class_names" and value is not None and (value or None) != (before[name] or None)
    ]
    if given.get("class_names") and len(given["class_names"]) != before["num_label_classes"]:
        conflicts.append(f"it has {before['num_label_classes']} classes, not {len(given['class_names'])}")
    if conflicts:
        raise UserError(
            f"{given['model_dir']} holds another network: {'; '.join(conflicts)}. Use a new --model_dir for this one."
        )


def _over_saved(command: Values, saved: Saved) -> tuple[Values, Values]:
    """What has been given, and the rest of the folder's values. Null clears either, but not the network."""
    _refuse_another_network(command, saved)
    command = {n: v for n, v in command.items() if v is not None or SCHEMA.fields[n].group.scope is not Scope.MODEL}
    given = SCHEMA.within(saved.given, *model_folder.LASTING) | command
    kept = {name: value for name, value in saved.lasting_derived().items() if name not in given and value is not None}
    return given, kept


def _without_effect(command: Values, params: Params, facts: Facts) -> Iterator[str]:
    by_reason = collections.defaultdict(list)
    for name, value in command.items():
        field = SCHEMA.fields[name]
        if value is not None and (field.rules.auto or value != field.default):
            reasons = [need.otherwise for need in (*field.group.needs, *field.rules.needs) if not need.holds(params)]
            reasons += ["on this data"] if facts.data and name in facts.data.unused_settings else []
            if reasons:
                by_reason[reasons[0].format_map(vars(params))].append(name)
    for reason, names in by_reason.items():
        yield f"{', '.join(names)} {'has' if len(names) == 1 else 'have'} no effect {reason}."


def resolve(command: Values, facts: Facts) -> Settings:
    """`command` is what this command sets. Call it again as the facts grow; the notices come with the devices."""
    given, kept = _over_saved(command, facts.saved) if facts.saved else (command, {})
    draft = Draft({name: value for name, value in given.items() if value is not None}, kept, facts, RULES)
    draft.offered = recipe_rules.offered(draft)
    values = {name: getattr(draft, name) for name in SCHEMA.fields}
    params = Params(**values, schedule_offset=recipe_rules.schedule_offset(draft))
    notices = (*recipe_rules.notices(draft), *device_rules.notices(draft)) if facts.devices else ()
    notices += tuple(_without_effect(command, params, facts)) if facts.devices else ()
    given = {name: value for name, value in draft.given.items() if name not in draft.derived}
    changes = facts.saved.differences(params) if facts.saved and facts.has_checkpoint else ()
    return Settings(params, given, draft.derived, notices, changes)
