"""What `nnUNetv2_train -tr` finds."""

from nnunet_ext.plugin import messages, predictor

from .diffusion import DiffusionTrainer
from .hybrid_swin import HybridSwinTrainer
from .plain_denoiser import PlainDenoiserTrainer
from .swin_unetr import SwinUNETRTrainer
from .unet import StockBudgetTrainer, UNetRecipeTrainer

__all__ = [
    "DiffusionTrainer",
    "HybridSwinTrainer",
    "PlainDenoiserTrainer",
    "StockBudgetTrainer",
    "SwinUNETRTrainer",
    "UNetRecipeTrainer",
]

messages.install()
predictor.install()
