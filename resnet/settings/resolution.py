"""From what was given and what is known, to the settings in force. It reads and prints nothing."""

import collections
import dataclasses
from collections.abc import Iterator

from resnet.common.base.errors import UserError
from resnet.common.config.schema import Need, Scope, Values
from resnet.settings import device_rules, model_folder, recipe_rules
from resnet.settings.draft import Draft, Facts
from resnet.settings.model_folder import Saved
from resnet.settings.notices import Change, Notice
from resnet.settings.params import SCHEMA, Given, Params, SettingValues

RULE_SETS = [
    recipe_rules.FOLDER_RULES,
    recipe_rules.DATA_RULES,
    recipe_rules.TRAINING_RULES,
    device_rules.RULES,
    device_rules.TRAINING_RULES,
]
_USED_BY_THE_DATA = Need(lambda p: False, "on this data")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The `params` in force, and where they came from. `given` is by this command or the folder's earlier ones."""

    params: Params
    given: Values
    derived: Values
    draft: Draft = dataclasses.field(compare=False, repr=False)  # To find the data by, if it is needed later.
    notices: tuple[Notice, ...] = ()
    changes: tuple[Change, ...] = ()

    def as_saved(self) -> Saved:
        """Returns the content of params.yaml. What was taken over from a folder's defaults is still a default."""
        derived = {}
        for name, value in self.derived.items():
            field = SCHEMA.fields[name]
            if field.declaration.auto or value != field.default:
                derived[name] = value
        chosen = derived.keys() | self.given.keys()
        defaults = {name: value for name, value in self.params.as_dict().items() if name not in chosen}
        return Saved(self.given, derived, defaults)


def _refuse_another_network(given: Given, saved: Saved) -> None:
    before = SCHEMA.build(saved.in_force)
    conflicts = []
    for name, value in SCHEMA.within(given.values, Scope.MODEL).items():
        stored = getattr(before, name)
        if name != "class_names" and value is not None and (value or None) != (stored or None):
            conflicts.append(f"{name} is {stored} there, not {value}")
    if given.class_names and len(given.class_names) != before.num_label_classes:
        conflicts.append(f"it has {before.num_label_classes} classes, not {len(given.class_names)}")
    if conflicts:
        raise UserError(
            f"{given.model_dir} holds another network: {'; '.join(conflicts)}. Use a new --model_dir for this one."
        )


def _without_nulls(values: Values) -> Values:
    return {name: value for name, value in values.items() if value is not None}


def make_draft(given: Given, facts: Facts) -> Draft:
    """Returns the settings as far as `facts` decide them. Null clears a model folder's value, but not its network."""
    chosen = given.values
    kept = {}
    if facts.saved:
        _refuse_another_network(given, facts.saved)
        network_nulls = [name for name, value in SCHEMA.within(chosen, Scope.MODEL).items() if value is None]
        chosen = SCHEMA.within(facts.saved.given, *model_folder.LASTING) | given.without(network_nulls).values
        kept = {name: value for name, value in facts.saved.lasting_derived().items() if name not in chosen}
    draft = Draft(_without_nulls(chosen), _without_nulls(kept), facts, RULE_SETS)
    draft.offered = recipe_rules.offered(draft)
    return draft


def unmet_need(name: str, values: SettingValues) -> Need | None:
    """Returns the first need of a setting that does not hold, or None if it has an effect."""
    field = SCHEMA.fields[name]
    needs = (*field.group.needs, *field.declaration.needs)
    return next((need for need in needs if not need.holds(values)), None)


def _notices_of_no_effect(given: Given, params: Params, facts: Facts) -> Iterator[Notice]:
    unused_by_the_data = facts.data.unused_settings if facts.data else ()
    names_by_reason = collections.defaultdict(list)
    needs_by_reason: dict[str, Need] = {}
    for name, value in _without_nulls(given.values).items():
        field = SCHEMA.fields[name]
        if value == field.default and not field.declaration.auto:
            continue
        need = unmet_need(name, params)
        if need is None and name in unused_by_the_data:
            need = _USED_BY_THE_DATA
        if need is not None:
            reason = need.otherwise.format(task=params.task, **params.as_dict())
            names_by_reason[reason].append(name)
            needs_by_reason.setdefault(reason, need)
    for reason, names in names_by_reason.items():
        verb = "has" if len(names) == 1 else "have"
        yield Notice(f"{', '.join(names)} {verb} no effect {reason}.", unmet_need=needs_by_reason[reason])


def resolve(given: Given, facts: Facts) -> Settings:
    """Returns the settings in force. There are notices only if `facts` has the devices."""
    draft = make_draft(given, facts)
    params = Params(**draft.as_dict(), schedule_offset=recipe_rules.schedule_offset(draft))
    notices: list[Notice] = []
    if facts.devices:
        notices += recipe_rules.notices(draft)
        notices += device_rules.notices(draft)
        notices += _notices_of_no_effect(given, params, facts)
    changes = facts.saved.differences(params) if facts.saved and facts.has_checkpoint else ()
    kept_as_given = {name: value for name, value in draft.given.items() if name not in draft.derived}
    return Settings(params, kept_as_given, draft.derived, draft, tuple(notices), changes)
