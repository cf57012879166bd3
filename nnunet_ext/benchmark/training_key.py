"""Selects the settings that are hashed into the name of a training's results directory."""

from nnunet_ext.files import Json
from nnunet_ext.settings.common import Settings

# The settings that nnunet-ext 0.1.0 hashed. Changing these lists orphans finished trainings.
_COMMON_KEYS = """method precision epochs iterations_per_epoch validation_iterations minutes seed optimizer
    learning_rate weight_decay warmup averaging augmentation shading foreground_fraction"""
_METHOD_KEYS = {
    "hybrid-swin": """widths depths window head_size norm deep_supervision channel_groups swin_stems cnn_stems
        mscam tdsm skips cross_entropy_weight""",
    "diffusion": "widths et_widths blocks noise_levels recycling et_channels outputs class_balance",
    "stock": "deep_supervision",
    "unet": "cross_entropy_weight deep_supervision",
    "swinunetr": "cross_entropy_weight feature_size window norm",
    "plain-denoiser": "widths blocks class_balance",
}


def select_hashed_settings(settings: Settings) -> Json:
    """A later setting counts only if it differs from its default, which is what earlier trainings used."""
    always_hashed = {*_COMMON_KEYS.split(), *_METHOD_KEYS.get(settings.method, "").split()}
    changed = settings.model_dump(mode="json", exclude=set(settings.PREDICTION_KEYS), exclude_defaults=True)
    return changed | settings.model_dump(mode="json", include=always_hashed) | {"format": 1}
