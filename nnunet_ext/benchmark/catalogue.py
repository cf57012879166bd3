"""The models that `benchmark` knows by name, and the configuration that each trains with.

Ablations and controls are derived from their method's configuration at every run, so that they follow any
change to it, and differ from it in nothing else.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from nnunet_ext.files import Json
from nnunet_ext.settings.baselines import PlainDenoiserSettings, SwinUNETRSettings, UNetSettings
from nnunet_ext.settings.common import Settings
from nnunet_ext.settings.diffusion import DiffusionSettings
from nnunet_ext.settings.hybrid_swin import ABLATIONS, HybridSwinSettings
from nnunet_ext.settings.plans import SECTION, inherited, settings_of

STOCK, HYBRID, DIFFUSION = "nnUNetPlans", "HybridSwinPlans", "DiffusionPlans"
PLANNERS = {
    STOCK: "ExperimentPlanner",
    HYBRID: "HybridSwinPlanner",
    DIFFUSION: "DiffusionPlanner",
    "nnUNetResEncUNetMPlans": "nnUNetPlannerResEncM",
    "nnUNetResEncUNetLPlans": "nnUNetPlannerResEncL",
}
ENSEMBLE, ENSEMBLED = "ensemble", ("hybrid-swin", "diffusion")
SMALL_FEATURE_SIZE = 12  # the narrowest that SwinUNETR allows

Plans = Callable[[str], Json]  # gives the plans of a name
Configured = tuple[Json, str, Json]  # plans, and the name and whole content of a configuration


@dataclass(frozen=True)
class Model:
    about: str
    trainer: str
    configure: Callable[[Plans, bool], Configured]  # the flag asks for the size that suits a CPU
    prediction: Json = field(default_factory=dict)  # settings that need no training run of their own


def _read(plans: Json, name: str) -> Configured:
    configuration = inherited(plans, name)
    configuration.pop("inherits_from", None)
    return plans, name, configuration


def _hybrid(read: Plans, small: bool, **ablation: object) -> Configured:
    plans, name, configuration = _read(read(HYBRID), "3d_small" if small else "3d_fullres")
    return plans, name, configuration | {SECTION: configuration[SECTION] | ablation}


def _diffusion(read: Plans, small: bool) -> Configured:
    return _read(read(DIFFUSION), "2d_small" if small else "2d")


def _stock(read: Plans, small: bool, preset: str = STOCK) -> Configured:
    """Whatever section the plans have was written for our trainers, and must not reach a baseline."""
    plans, name, configuration = _read(read(preset), "3d_fullres")
    if small:
        architecture = configuration["architecture"]
        plans, name, configuration = _hybrid(read, small)
        levels = configuration["architecture"]["arch_kwargs"]
        widths = settings_of(configuration, HybridSwinSettings).widths[1:]
        configuration = configuration | {"architecture": _narrowed(architecture, levels, list(widths))}
    return plans, name, configuration | {SECTION: {"method": "stock"}}


def _narrowed(architecture: Json, levels: Json, widths: list[int]) -> Json:
    """The same kind of network, with these widths and the strides and kernels of `levels`."""
    kwargs = architecture["arch_kwargs"] | {"features_per_stage": widths}
    kwargs |= {key: levels[key] for key in ("n_stages", "kernel_sizes", "strides")}
    for key in [key for key in kwargs if "_per_stage" in key]:
        count = levels["n_stages"] - key.endswith("_decoder")
        kwargs[key] = (kwargs[key] + kwargs[key][-1:] * count)[:count]
    return architecture | {"arch_kwargs": kwargs}


def _shared(method: Settings, control: type[Settings]) -> Json:
    """A section for `control`, with the method's value of every setting that both have."""
    section = method.model_dump(mode="json", include=set(control.model_fields))
    return section | {"method": control.model_fields["method"].default}


def _stock_with_our_recipe(read: Plans, small: bool) -> Configured:
    plans, name, configuration = _stock(read, small)
    hybrid = settings_of(_hybrid(read, small)[2], HybridSwinSettings)
    architecture = configuration["architecture"]
    if hybrid.norm == "batch":  # our choice, not the paper's, so its gain is not the architecture's
        kwargs = architecture["arch_kwargs"] | {"norm_op": "torch.nn.modules.batchnorm.BatchNorm3d"}
        architecture = architecture | {"arch_kwargs": kwargs}
    return plans, name, configuration | {"architecture": architecture, SECTION: _shared(hybrid, UNetSettings)}


def _swin_unetr(read: Plans, small: bool) -> Configured:
    plans, name, configuration = _stock(read, small)
    hybrid = settings_of(_hybrid(read, small)[2], HybridSwinSettings)
    section = _shared(hybrid, SwinUNETRSettings) | ({"feature_size": SMALL_FEATURE_SIZE} if small else {})
    step = 2**SwinUNETRSettings.HALVINGS
    patch = [step * math.ceil(n / step) for n in configuration["patch_size"]]
    if hybrid.norm == "instance" and max(patch) == step:  # which cannot normalise a single voxel
        patch[0] *= 2
    return plans, name, configuration | {"patch_size": patch, SECTION: section}


def _plain_denoiser(read: Plans, small: bool) -> Configured:
    plans, name, configuration = _diffusion(read, small)
    section = _shared(settings_of(configuration, DiffusionSettings), PlainDenoiserSettings)
    return plans, name, configuration | {SECTION: section}


MODELS = {
    "hybrid-swin": Model("The hybrid Swin network", "HybridSwinTrainer", _hybrid),
    **{
        f"hybrid-swin-{name.replace('_', '-')}": Model(
            "Ablation: " + " ".join(f"{key}={value}".lower() for key, value in ablation.items()),
            "HybridSwinTrainer",
            partial(_hybrid, **ablation),
        )
        for name, ablation in ABLATIONS.items()
    },
    "diffusion": Model("Diffusion with ET refinement", "DiffusionTrainer", _diffusion, {"refine": True}),
    "diffusion-no-refinement": Model(
        "Diffusion, trained with its ET denoiser but run without",
        "DiffusionTrainer",
        _diffusion,
        {"refine": False},
    ),
    "nnunet": Model("nnU-Net with its own recipe", "StockBudgetTrainer", _stock),
    **{
        f"resenc-{size.lower()}": Model(
            f"nnU-Net's ResEnc {size} with its own recipe",
            "StockBudgetTrainer",
            partial(_stock, preset=f"nnUNetResEncUNet{size}Plans"),
        )
        for size in "ML"
    },
    "swinunetr": Model("MONAI's SwinUNETR with the hybrid Swin's recipe", "SwinUNETRTrainer", _swin_unetr),
    "nnunet-our-recipe": Model(
        "Control: nnU-Net's network with the hybrid Swin's recipe",
        "UNetRecipeTrainer",
        _stock_with_our_recipe,
    ),
    "diffusion-plain": Model(
        "Control: the diffusion U-Net as a plain segmenter", "PlainDenoiserTrainer", _plain_denoiser
    ),
}
