"""Changes the settings in a plans file, or in a trained model."""

import re
from pathlib import Path

from pydantic import PositiveInt, TypeAdapter, ValidationError

from nnunet_ext.errors import UserError
from nnunet_ext.files import Json, read_json, write_json
from nnunet_ext.settings.common import FORMAT
from nnunet_ext.settings.plans import (
    KEYS,
    METHODS,
    PAPERS,
    SECTION,
    check_keys,
    inherited,
    resolved_settings,
    settings_of,
)

# nnU-Net's own entries, which lie beside our section and hold for its trainers too.
STOCK_KEYS: dict[str, TypeAdapter] = {
    "patch_size": TypeAdapter(list[PositiveInt]),
    "batch_size": TypeAdapter(PositiveInt),
    "batch_dice": TypeAdapter(bool),
}


def configure_plans(plans_file: Path, source: str, changes: Json, name: str | None = None) -> None:
    """Changes the configuration `source` in place, or with `name` adds a variant that inherits from it."""
    if not plans_file.is_file():
        raise UserError(f"{plans_file} does not exist. Run nnUNetv2_plan_experiment with its planner first.")
    plans = read_json(plans_file)
    configurations = plans["configurations"]
    inherited(plans, source)
    if name not in (None, source):
        if not re.fullmatch(r"[\w.-]+", name) or "__" in f"_{name}":
            raise UserError(f"the name {name!r} may hold letters, digits, '.', '-' and single inner '_'.")
        if configurations.setdefault(name, {"inherits_from": source}).get("inherits_from") != source:
            raise UserError(f"{name} exists already. To change it, give --from {name} without --name.")
    _apply(plans, name or source, changes, read_json(plans_file.with_name("dataset.json")))
    write_json(plans_file, plans)


def configure_model(folder: Path, changes: Json) -> None:
    """Changes how a trained model predicts."""
    plans = read_json(folder / "plans.json")
    name = plans.get(SECTION, {}).get("configuration")
    if name is None:
        raise UserError(f"{folder} was not trained by a trainer of nnunet-ext, so it has no such settings.")
    kind = METHODS[inherited(plans, name)[SECTION]["method"]]
    free = kind.PREDICTION_KEYS
    check_keys(changes, KEYS | set(STOCK_KEYS))
    if fixed := sorted(set(changes) - free):
        raise UserError(f"{fixed[0]} is fixed by training. A trained model takes {', '.join(sorted(free))}.")
    dataset = read_json(folder / "dataset.json")
    _apply(plans, name, changes, dataset)
    settings = resolved_settings(inherited(plans, name), kind, dataset)
    plans["configurations"][name][SECTION] = settings.model_dump(mode="json")
    write_json(folder / "plans.json", plans)


def _apply(plans: Json, name: str, changes: Json, dataset: Json) -> None:
    check_keys(changes, KEYS | set(STOCK_KEYS))
    configuration = plans["configurations"][name]
    # nnU-Net's inheritance is shallow, so the whole merged section is written.
    section = configuration[SECTION] = {"format": FORMAT} | inherited(plans, name).get(SECTION, {})
    for key, value in changes.items():
        if key not in STOCK_KEYS:
            section[key] = value
            continue
        try:
            configuration[key] = STOCK_KEYS[key].validate_python(value)
        except ValidationError as error:
            raise UserError(f"bad setting: {key}={value!r}: {error.errors()[0]['msg']}.") from error
    section |= _checked(inherited(plans, name), changes, dataset)


def _checked(configuration: Json, changes: Json, dataset: Json) -> Json:
    """Our changed settings, with their proper types. Each must reach a trainer that accepts the result."""
    method = configuration[SECTION].get("method")
    if method not in (None, *METHODS):
        raise UserError(f"bad setting: method={method!r}: the methods are {', '.join(METHODS)}.")
    accepted: Json = {}
    errors = {}
    # A section that names no method serves both papers' trainers, and any other whose own key is changed.
    own = set(changes) - {key for kind in PAPERS for key in kind.model_fields}
    served = [kind for kind in METHODS.values() if kind in PAPERS or own & set(kind.model_fields)]
    for kind in [METHODS[method]] if method else served:
        try:
            resolved_settings(configuration, kind, dataset)
            accepted |= settings_of(configuration, kind).model_dump(mode="json")
        except UserError as error:
            errors[kind] = error
    for kind, refusal in errors.items():
        if not accepted or any(key in kind.model_fields and key not in accepted for key in changes):
            raise refusal
    return {key: accepted[key] for key in changes if key not in STOCK_KEYS}
