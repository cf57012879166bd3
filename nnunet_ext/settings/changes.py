"""Compares the plans and the dataset.json of a stored run with those of a new request."""

import math
from collections.abc import Collection

from nnunet_ext.files import Json
from nnunet_ext.settings.common import NEW_MODEL_DEFAULTS, Settings, channel_names
from nnunet_ext.settings.plans import SECTION, inherited, resolved_settings, settings_of

BUDGET_KEYS = ("epochs", "minutes")


def list_changed_settings(
    stored: Json, other: Json, kind: type[Settings], dataset: Json, name: str, ignored: Collection[str] = ()
) -> str:
    """The keys in which two plans would train different models in the configuration `name`."""
    # Where the other plans state no value, a stored model keeps its own and gets no newer default.
    kept = settings_of(inherited(stored, name), kind).model_dump(include=set(NEW_MODEL_DEFAULTS))

    def get_identity(plans: Json) -> Json:
        configuration = inherited(plans, name)
        configuration[SECTION] = kept | configuration.get(SECTION, {})
        settings = resolved_settings(configuration, kind, dataset)
        return (
            {key: plans[key] for key in ("transpose_forward", "image_reader_writer")}
            | {key: configuration[key] for key in configuration.keys() - {"inherits_from", SECTION}}
            | settings.model_dump(exclude={"format", *settings.PREDICTION_KEYS, *ignored})
        )

    return ", ".join(sorted(find_changed_entries(get_identity(stored), get_identity(other))))


def list_changed_dataset_keys(stored: Json, other: Json) -> str:
    def get_identity(dataset: Json) -> Json:
        labels = list(dataset["labels"].items()), dataset.get("regions_class_order")
        return {"labels": labels, "channel_names": channel_names(dataset)}

    return ", ".join(sorted(find_changed_entries(get_identity(stored), get_identity(other))))


def find_changed_entries(before: Json, after: Json) -> Json:
    """With their values in `after`."""
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}


def find_raised_budgets(stored: Json, requested: Json, kind: type[Settings], name: str) -> Json:
    """The `epochs` and `minutes` that the `requested` plans state, where they exceed the `stored` ones."""
    before, after = (settings_of(inherited(plans, name), kind) for plans in (stored, requested))
    return {
        key: getattr(after, key)
        for key in after.model_fields_set.intersection(BUDGET_KEYS)
        if (getattr(after, key) or math.inf) > (getattr(before, key) or math.inf)
    }
