"""Reads and checks the settings of a configuration in a plans file."""

import difflib
from collections.abc import Iterable

import numpy as np
from pydantic import ValidationError

from nnunet_ext.errors import UserError
from nnunet_ext.files import Json
from nnunet_ext.settings.baselines import (
    PlainDenoiserSettings,
    StockSettings,
    SwinUNETRSettings,
    UNetSettings,
)
from nnunet_ext.settings.common import FORMAT, Settings, check_format
from nnunet_ext.settings.diffusion import DiffusionSettings
from nnunet_ext.settings.hybrid_swin import HybridSwinSettings

SECTION = "nnunet_ext"
PAPERS: tuple[type[Settings], ...] = (HybridSwinSettings, DiffusionSettings)
BASELINES: tuple[type[Settings], ...] = (
    StockSettings,
    UNetSettings,
    SwinUNETRSettings,
    PlainDenoiserSettings,
)
METHODS: dict[str, type[Settings]] = {
    kind.model_fields["method"].default: kind for kind in PAPERS + BASELINES
}
KEYS = {key for kind in METHODS.values() for key in kind.model_fields}


def inherited(plans: Json, name: str) -> Json:
    """The configuration with its ancestors' entries. nnU-Net's own reader would load torch."""
    configurations = plans["configurations"]
    merged: Json = {}
    seen = []
    while name is not None:
        if name not in configurations:
            raise UserError(
                f"{plans['plans_name']} has no configuration {name!r}, only {', '.join(configurations)}."
            )
        if name in seen:
            raise UserError(f"the configuration {name!r} of {plans['plans_name']} inherits from itself.")
        seen.append(name)
        merged = configurations[name] | merged
        name = configurations[name].get("inherits_from")
    return merged


def update_section(plans: Json, name: str, values: Json) -> Json:
    """A copy of `plans` with these settings in the configuration `name`."""
    section = inherited(plans, name).get(SECTION, {}) | values
    configuration = plans["configurations"][name] | {SECTION: section}
    return plans | {"configurations": plans["configurations"] | {name: configuration}}


def check_keys(keys: Iterable[str], valid: Iterable[str]) -> None:
    for key in keys:
        if key not in valid:
            nearest = difflib.get_close_matches(key, sorted(valid), n=1, cutoff=0)[0]
            raise UserError(f"there is no setting {key!r}. The nearest is {nearest!r}.")


def settings_of[Kind: Settings](configuration: Json, kind: type[Kind]) -> Kind:
    """A section that names no method, as on stock plans, serves every trainer: each takes its own keys."""
    section = configuration.get(SECTION, {})
    check_format(section.get("format", 1), FORMAT, f"the plans' {SECTION} section")
    method = kind.model_fields["method"].default
    if section.get("method", method) != method:
        raise UserError(f"this configuration is for {section['method']}, and the trainer is for {method}.")
    check_keys(section, kind.model_fields if "method" in section else KEYS | set(kind.model_fields))
    try:
        return kind.model_validate({key: value for key, value in section.items() if key in kind.model_fields})
    except ValidationError as error:
        first = error.errors()[0]
        where = f"{first['loc'][0]}={section[first['loc'][0]]!r}: " if first["loc"] else ""
        raise UserError(f"bad setting: {where}{first['msg'].removeprefix('Value error, ')}.") from error


def resolved_settings[Kind: Settings](configuration: Json, kind: type[Kind], dataset: Json) -> Kind:
    """The settings for training on this dataset, checked against the patch."""
    patch = configuration["patch_size"]
    strides, _ = levels_of(configuration, kind)
    if not strides:
        raise UserError(f"the patch {patch} is too small to down-sample even once.")
    divisor = np.prod(strides, axis=0).tolist()
    if len(patch) != len(divisor) or np.any(np.mod(patch, divisor)):
        raise UserError(f"patch_size={patch} must be a multiple of {divisor}, the network's strides.")
    return settings_of(configuration, kind).resolved(dataset, len(patch))


def levels_of(configuration: Json, kind: type[Settings]) -> tuple[tuple[tuple[int, ...], ...], ...]:
    """The plans' first strides, as many as the method takes, and the kernels of the levels that they join."""
    planned = configuration["architecture"]["arch_kwargs"]
    strides = planned["strides"][1 : kind.MAX_STRIDES + 1]  # nnU-Net lists (1, 1, 1) for the first level
    kernels = planned["kernel_sizes"][: len(strides) + 1]
    return tuple(map(tuple, strides)), tuple(map(tuple, kernels))
