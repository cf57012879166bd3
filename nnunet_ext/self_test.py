"""What `doctor` runs in a new process: a step on each device, and a tiny run through nnU-Net's own functions.

Each result is one line of standard output that starts with PREFIX. A failure ends the process.
"""

import os
import sys
from pathlib import Path

from nnunet_ext import paths

PREFIX = "self-test\t"
CONFIGURATION = "3d_fullres"


def report(subject: str, state: str) -> None:
    print(f"{PREFIX}{subject}\t{state}", flush=True)


def run_steps() -> None:
    import torch

    from nnunet_ext import hardware
    from nnunet_ext.kernels.cuda.selection import describe_selections, forget_selections
    from nnunet_ext.networks.base import Geometry, runs_in_numba
    from nnunet_ext.networks.hybrid_swin import HybridSwin
    from nnunet_ext.settings.hybrid_swin import HybridSwinArchitecture

    design = HybridSwinArchitecture(channel_groups=((0, 1), (2, 3)))
    for device in map(torch.device, [f"cuda:{i}" for i in range(torch.cuda.device_count())] or ["cpu"]):
        forget_selections()
        network = HybridSwin(4, 3, Geometry.isotropic(3, 2), design).to(device)
        image = torch.randn(1, 4, *[16 if device.type == "cpu" else 96] * 3, device=device)
        with hardware.autocast(hardware.compute_dtype("auto", device), device):
            loss = network(image).float().square().mean()
        loss.backward()
        if (
            not torch.nn.utils.get_total_norm([p.grad for p in network.parameters() if p.grad is not None])
            > 0
        ):
            sys.exit(f"a training step on {device} gave a gradient that is zero or NaN")
        kernels = ["Numba kernels"] if runs_in_numba(image) else describe_selections()
        report(f"step on {device}", "; ".join(kernels) or "torch's operators")


def run_round_trip(directory: Path) -> None:
    """Trains two steps, continues the finished run, and predicts with nnU-Net's predictor and with ours."""
    import numpy as np
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

    from nnunet_ext import hardware
    from nnunet_ext.brats.phantoms import write_phantom
    from nnunet_ext.cli.main import main
    from nnunet_ext.inference.predictor import Predictor

    cases = [write_phantom(directory / "cases", seed, shape=(36, 38, 30)) for seed in range(5)]
    if main(["import", str(directory / "cases"), "-d", "1"]):
        sys.exit("`import` refused the phantoms")
    api.extract_fingerprints([1], num_processes=1, verbose=False)
    api.plan_experiments([1])
    api.preprocess([1], configurations=[CONFIGURATION], num_processes=[1])
    settings = "epochs=1 iterations_per_epoch=2 validation_iterations=1 widths=4,8,8,8,8 head_size=4"
    main(
        [
            "configure",
            "1",
            "--from",
            CONFIGURATION,
            "--set",
            *settings.split(),
            "patch_size=16,16,16",
            "mirror_axes=[]",
        ]
    )

    device = hardware.choose_device(None)
    for continues in (False, True):
        trainer = get_trainer_from_args(
            "1", CONFIGURATION, 0, "HybridSwinTrainer", "nnUNetPlans", continues, device
        )
        maybe_load_checkpoint(trainer, continues, False)
        if continues and not trainer.budget.spent:
            sys.exit("--c would train a finished run again")
        trainer.run_training()
    report("training", "trains, saves and continues")

    stock = nnUNetPredictor(device=device, allow_tqdm=False)
    stock.initialize_from_trained_model_folder(trainer.output_folder_base, [0])
    files = sorted(paths.root(paths.RAW).glob(f"*/imagesTr/{cases[0].name}_*"))
    image, properties = stock.plans_manager.image_reader_writer_class().read_images(list(map(str, files)))
    _, expected = stock.predict_single_npy_array(image, properties, save_or_return_probabilities=True)
    actual = Predictor(trainer.output_folder_base, device=device).predict(cases[0]).probabilities["ET"]
    if not np.isclose(actual.max(), expected[-1].max(), atol=0.01):
        sys.exit("nnU-Net's predictor and ours give different probabilities")
    report("prediction", "nnU-Net's predictor and ours agree")


if __name__ == "__main__":
    os.environ |= {variable: str(Path(variable).absolute()) for variable in paths.VARIABLES}
    os.environ |= {"nnUNet_compile": "false", "nnUNet_n_proc_DA": "1"}
    run_steps()
    run_round_trip(Path.cwd())
