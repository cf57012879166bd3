"""Times `nnunet-ext predict` beside `nnUNetv2_predict`, as whole processes, with fold 0 of stock models."""

import argparse
import contextlib
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from nnunet_ext import paths
from nnunet_ext.brats.cases import Case, find_cases
from nnunet_ext.brats.phantoms import write_phantom
from nnunet_ext.brats.sequences import SEQUENCES
from nnunet_ext.files import write_json
from nnunet_ext.inference.predictor import Predictor
from nnunet_ext.plugin.versions import IS_2_9

from measure import Run, command, gigaflops, isolated, machine, product_rate

OUR_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "GLIBC_TUNABLES": "glibc.malloc.mxfast=0",
}
SMALL_CASES = 50


class Race:
    """One model on one set of cases."""

    def __init__(
        self, model: Path, cases: list[Case], folder: Path, device: torch.device, folds: Sequence[int] = (0,)
    ) -> None:
        self.model, self.cases, self.device, self.folds = model.resolve(), cases, device, folds
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.scans = self.folder / "scans"
        self.scans.mkdir()
        for case in self.cases:
            for number, sequence in enumerate(SEQUENCES):
                shutil.copy(case.file(sequence), self.scans / f"{case}_{number:04d}.nii.gz")
        print(f"\n{model.name}, cases: {len(cases)}", flush=True)

    def ours(self, preset: str, *options: str) -> Run:
        arguments = (
            "-i",
            self.scans,
            "-o",
            self.folder / preset,
            "-m",
            self.model,
            "-f",
            *self.folds,
            *options,
        )
        run = command("nnunet-ext", "predict", *arguments, "--preset", preset, "--device", self.device)
        return _shown(f"ours, {preset}", run)

    def stock(
        self, *options: str, workers: int = 0, allocator: bool = False, program: str = "nnUNetv2_predict"
    ) -> Run:
        """For one case, workers only add their start-up."""
        trainer, plans, configuration = self.model.name.split("__")
        model = (
            "-d",
            self.model.parent.name,
            "-tr",
            trainer,
            "-p",
            plans,
            "-c",
            configuration,
            "-f",
            *self.folds,
        )
        options = (*options, "-npp", str(workers), "-nps", str(workers))
        run = command(
            *(program, "-i", self.scans, "-o", self.folder / "stock", "-device", self.device.type),
            *model,
            *options,
            environment={paths.RESULTS: str(self.model.parents[1]), **(OUR_ALLOCATOR if allocator else {})},
        )
        return _shown(" ".join([program, *options, *["with our allocator"] * allocator]), run)

    def time_peers(self) -> dict[str, Run]:
        peers = {"stock": self.stock()}
        if IS_2_9:
            peers["streaming"] = self.stock(workers=1, program="nnUNetv2_predict_streaming")
        return peers


def _shown(name: str, run: Run) -> Run:
    print(f"  {name:<48}{run.seconds:8.1f} s {run.gigabytes:6.2f} GB", flush=True)
    return run


def show_ratios(ours: dict[str, Run], **peers: Run) -> None:
    for preset, run in ours.items():
        ratios = (f"{peer.seconds / run.seconds:.2f}x {name}" for name, peer in peers.items())
        print(f"  {preset}: {', '.join(ratios)}", flush=True)


def untrained_stock_model(dataset: str, configuration: str) -> Path:
    """The time of `exact`, and of the stock command, does not depend on the weights."""
    from nnunetv2.run.run_training import get_trainer_from_args

    with contextlib.redirect_stdout(None):
        trainer = get_trainer_from_args(dataset, configuration, 0, device=torch.device("cpu"))
        trainer.initialize()
        trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        trainer.save_checkpoint(f"{trainer.output_folder}/checkpoint_final.pth")
    model = Path(trainer.output_folder_base)
    write_json(model / "plans.json", trainer.plans_manager.plans)
    write_json(model / "dataset.json", trainer.dataset_json)
    return model


def exact_gigaflops(race: Race) -> float:
    predictor = Predictor(race.model, folds=[0], device="cpu")
    model = predictor.members[0]
    sizes = [model.tiling.pad(predictor.prepare(case).frames[model].volume)[0].shape for case in race.cases]
    views = sum(len(model.tiling.views(model.tiling.tiles(size[1:]))) for size in sizes)
    tile = torch.zeros(1, len(SEQUENCES), *model.tiling.patch, device="meta")
    return views * gigaflops(lambda: model.network.to("meta")(tile))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", type=Path, help="a case at 1 mm")
    parser.add_argument("--full", type=Path, metavar="MODEL", help="a default-sized 3d_fullres model")
    parser.add_argument("--flat", type=Path, metavar="MODEL", help="a default-sized 2d model")
    parser.add_argument("--small", type=Path, metavar="MODEL", help=f"a model for {SMALL_CASES} phantoms")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    rate, _ = isolated(product_rate, args.device)
    print(f"{machine(args.device)}. A large matrix product runs at {rate:,.0f} GFLOP/s.")
    with tempfile.TemporaryDirectory() as folder:
        if args.full:
            race = Race(args.full, find_cases([args.case])[0], Path(folder), args.device)
            ours = {preset: race.ours(preset) for preset in ("exact", "fast")}
            share = isolated(exact_gigaflops, race)[0] / ours["exact"].seconds / rate
            print(f"  exact does the plain network's arithmetic at {share:.0%} of that rate")
            unmirrored, allocator = race.stock("--disable_tta"), race.stock(allocator=True)
            show_ratios(ours, allocator=allocator, disable_tta=unmirrored, **race.time_peers())
        if args.flat:
            race = Race(args.flat, find_cases([args.case])[0], Path(folder), args.device)
            show_ratios({preset: race.ours(preset) for preset in ("exact", "fast")}, **race.time_peers())
        if args.small:
            phantoms = Path(folder, "phantoms")
            for seed in range(SMALL_CASES):
                write_phantom(phantoms, seed, shape=(32, 38, 30))
            cases, _ = find_cases([phantoms])
            race = Race(args.small, cases[:1], Path(folder), args.device)
            race.ours("exact")
            race.stock()
            race = Race(args.small, cases, Path(folder), args.device)
            ours = {preset: race.ours(preset) for preset in ("exact", "fast")}
            show_ratios(ours, stock_with_workers=race.stock(workers=1), **race.time_peers())


if __name__ == "__main__":
    main()
