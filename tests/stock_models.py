"""Results folders of tiny untrained stock networks, and what nnU-Net itself predicts with them."""

import json

import nibabel as nib
import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from helpers import CPU, load, randomised

RESENC = "dynamic_network_architectures.architectures.unet.ResidualEncoderUNet"
CLASSES = {"labels": {"background": 0, "edema": 1, "non-enhancing tumor": 2, "enhancing tumour": 3}}


def stock_model(
    prepared,
    folder,
    configuration="3d_fullres",
    *,
    folds=(0,),
    resenc=False,
    dataset=None,
    plans=None,
    **entries,
):
    source = prepared / "nnUNet_preprocessed" / "Dataset001_BraTS"
    dataset, plans = (
        load(source / "dataset.json") | (dataset or {}),
        load(source / "nnUNetPlans.json") | (plans or {}),
    )
    planned = plans["configurations"][configuration]
    dims, architecture = len(planned["patch_size"]), planned["architecture"]
    planned |= {"patch_size": [16, 24, 24][-dims:]} | entries
    layers = architecture["arch_kwargs"]
    layers |= {"n_stages": 3, "features_per_stage": [4, 8, 8], "n_conv_per_stage_decoder": [1, 1]}
    layers |= {"kernel_sizes": [[3] * dims] * 3, "strides": [[s] * dims for s in (1, 2, 2)]}
    del layers["n_conv_per_stage"]
    layers["n_blocks_per_stage" if resenc else "n_conv_per_stage"] = [1, 1, 1]
    if resenc:
        architecture["network_class_name"] = RESENC
    outputs = PlansManager(plans).get_label_manager(dataset).num_segmentation_heads
    for fold in folds:
        torch.manual_seed(fold)
        network = get_network_from_plans(
            architecture["network_class_name"], layers, architecture["_kw_requires_import"], 4, outputs
        )
        (folder / f"fold_{fold}").mkdir(parents=True)
        checkpoint = {
            "network_weights": randomised(network, fold).state_dict(),
            "logging": {"train_losses": [np.float32(0.5)], "ema_fg_dice": [np.float64(0.1)]},
            "init_args": {"configuration": configuration, "device": CPU},
            "trainer_name": "nnUNetTrainer",
            "inference_allowed_mirroring_axes": (1,),
        }
        torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    return folder


def stock_mask(model, files, output):
    predictor = nnUNetPredictor(device=CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), None)
    threads = torch.get_num_threads()
    predictor.predict_from_files_sequential([[str(file) for file in files]], [str(output)])
    torch.set_num_threads(threads)
    return np.asanyarray(nib.load(f"{output}.nii.gz").dataobj)
