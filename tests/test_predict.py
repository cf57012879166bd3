"""`nnunet-ext predict` and its Python API: the masks and maps."""

import itertools

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from nnunet_ext.brats.phantoms import phantom
from nnunet_ext.brats.schemes import SCHEMES, scheme_of_dataset
from nnunet_ext.errors import UserError
from nnunet_ext.inference import cleanup
from nnunet_ext.inference.labels import Labels
from nnunet_ext.inference.predictor import Predictor
from nnunet_ext.inference.tiles import Tiling
from nnunet_ext.inference.two_looks import TwoLooks
from nnunet_ext.inference.volume import predict_volume

from helpers import cli, load, shorten, trained, voxels
from stock_models import CLASSES, stock_mask, stock_model

SHAPE = (30, 34, 26)
NAMES = ("t1", "t1ce", "t2", "flair")
AXES = {
    "RAS": np.eye(3),
    "LPS": np.diag([-1, -1, 1]),
    "oblique": Rotation.from_euler("xz", [20, 10], degrees=True).as_matrix()
    @ np.eye(3)[[2, 0, 1]]
    * [1, -1, 1],
}


def write_case(folder, axes="LPS", spacing=(3, 3, 3), scans=None):
    folder.mkdir(parents=True)
    affine = nib.affines.from_matvec(AXES[axes] * spacing, [5, -7, 11])
    for name, scan in zip(NAMES, phantom(7, SHAPE)[0] if scans is None else scans, strict=True):
        image = nib.Nifti1Image(scan, affine)
        image.set_qform(affine, "scanner")
        image.set_sform(affine, "mni")
        nib.save(image, folder / f"x_{name}.nii.gz")
    return folder


@pytest.mark.parametrize(
    ("options", "reader", "axes", "spacing"),
    [
        ({"folds": (0, 1)}, "NibabelIOWithReorient", "oblique", (3, 3.6, 2.5)),
        ({"resenc": True}, "SimpleITKIO", "LPS", (3, 3, 3)),
        ({"configuration": "2d", "dataset": CLASSES}, "SimpleITKIOWithReorient", "oblique", (2.5, 3, 4)),
        ({"dataset": {"labels": {"background": 0, "a": 1, "b": 2}}}, "NibabelIO", "RAS", (3, 2.5, 3)),
    ],
)
def test_exact_gives_the_stock_mask(prepared, tmp_path, options, reader, axes, spacing):
    plans = {"image_reader_writer": reader, "transpose_forward": [1, 2, 0], "transpose_backward": [2, 0, 1]}
    model = stock_model(prepared, tmp_path / "model", plans=plans, **options)
    case = write_case(tmp_path / "case", axes, spacing)
    assert cli("predict", "-i", case, "-o", tmp_path / "out", "-m", model, "--set", "precision=fp32") == 0
    wanted = stock_mask(model, [case / f"x_{name}.nii.gz" for name in NAMES], tmp_path / "stock")
    assert np.bincount(wanted.ravel())[1:].max() > 500
    # nnU-Net sums in fp16, which loses the corners of the box around the brain.
    differs, brain = voxels(tmp_path / "out" / "x.nii.gz") != wanted, voxels(case / "x_t1.nii.gz") > 0
    assert differs[brain].mean() < 1e-3
    assert not voxels(tmp_path / "out" / "x.nii.gz")[~brain].any() and wanted[~brain].any()


@pytest.mark.parametrize("axes", AXES)
def test_maps_lie_on_the_source_grid_and_give_back_the_mask(prepared, tmp_path, axes):
    model, case, out = (
        stock_model(prepared, tmp_path / "model"),
        write_case(tmp_path / "in", axes),
        tmp_path / "out",
    )
    options = "--scheme", "brats2021", "--probabilities", "--min-component", 200
    assert cli("predict", "-i", case, "-o", out, "-m", model, *options) == 0
    scheme, mask = scheme_of_dataset(load(out / "dataset.json")), voxels(out / "x.nii.gz")
    assert (scheme.name, set(np.unique(mask))) == ("brats2021", {0, 1, 2, 4})
    source = nib.load(case / "x_t1.nii.gz")
    table = (out / "volumes.csv").read_text().splitlines()
    for region, ml in zip(("WT", "TC", "ET"), table[1].split(",")[1:], strict=True):
        path = out / "probabilities" / f"x_{region}.nii.gz"
        assert np.array_equal(voxels(path) > 0.5, np.isin(mask, scheme.region(region)))
        assert float(ml) == pytest.approx(0.027 * np.sum(voxels(path) > 0.5), rel=1e-4)
    for image in map(nib.load, [path, out / "x.nii.gz"]):
        for field in ("qform_code", "sform_code", "srow_x", "srow_z", "quatern_b"):
            assert np.array_equal(image.header[field], source.header[field])
    assert (out / "previews" / "x.png").stat().st_size > 1000


def test_every_way_to_name_a_case_gives_one_mask(prepared, tmp_path):
    channels = {"channel_names": {"0": "Flair", "1": "t1gd", "2": "T1w", "3": "T2"}}
    source = {"nnunet_ext": {"source_scheme": "brats2021"}}
    model = stock_model(prepared, tmp_path / "model", dataset=channels | source)
    case, numbered = write_case(tmp_path / "in"), tmp_path / "numbered"
    numbered.mkdir()
    for number, name in enumerate(("flair", "t1ce", "t1", "t2")):
        (numbered / f"x_{number:04d}.nii.gz").symlink_to(case / f"x_{name}.nii.gz")
    files = {name: case / f"x_{name}.nii.gz" for name in NAMES}
    assert (
        cli(
            "predict",
            *itertools.chain(*((f"--{n}", f) for n, f in files.items())),
            "-o",
            tmp_path / "out",
            "-m",
            model,
        )
        == 0
    )
    wanted, predictor = voxels(tmp_path / "out" / "x.nii.gz"), Predictor(model)
    assert wanted.max() == 3
    for source in (case, numbered, files):
        assert np.array_equal(predictor.predict(source).mask, wanted)
    with pytest.raises(UserError, match="given as the T1, but its name says T2"):
        predictor.predict(files | {"t1": files["t2"], "t2": files["t1"]})


def test_ensembles_match_outputs_by_name(prepared, tmp_path):
    case, regions = write_case(tmp_path / "in"), stock_model(prepared, tmp_path / "regions")
    classes = stock_model(prepared, tmp_path / "classes", "2d", dataset=CLASSES)
    backwards = {
        "labels": {"background": 0, "ET": [3], "TC": [1, 3], "WT": [1, 2, 3]},
        "regions_class_order": [3, 1, 2],
    }
    reordered = stock_model(prepared, tmp_path / "reordered", dataset=backwards)
    checkpoint = torch.load(path := reordered / "fold_0" / "checkpoint_final.pth", weights_only=False)
    for name, tensor in checkpoint["network_weights"].items():
        if "seg_layers" in name:
            tensor.copy_(tensor.flip(0))
    torch.save(checkpoint, path)

    alone = {model: Predictor(model).predict(case) for model in (regions, classes)}
    for first, second in [(regions, regions), (classes, classes), (regions, reordered)]:
        twice = Predictor([first, second], uncertainty=True).predict(case)
        assert np.array_equal(twice.mask, alone[first].mask)
        assert twice.uncertainty["disagreement"].max() < 1e-6
    mixed = Predictor([regions, classes], uncertainty=True).predict(case)
    et = [alone[model].probabilities["ET"] for model in (regions, classes)]
    assert np.allclose(mixed.probabilities["ET"], np.mean(et, axis=0))
    assert (mixed.uncertainty["disagreement"] >= np.std(et, axis=0) - 1e-6).all()
    assert 0.9 < mixed.uncertainty["entropy"].max() <= 1 + 1e-6

    other = stock_model(prepared, tmp_path / "other", dataset={"labels": {"background": 0, "liver": 1}})
    with pytest.raises(UserError, match=r"liver.* do not match by name"):
        Predictor([regions, other])


def test_refinement_and_et_maps_of_two_diffusion_folds(workspace):
    shorten("Diffusion", "et_weight=1", "precision=fp32", "learning_rate=0.02")
    for fold in (0, 1):
        trainer = trained("Diffusion", fold=fold)
    model, case = trainer.output_folder_base, write_case(workspace / "in", "oblique")
    own = Predictor(model, uncertainty=True).predict(case)
    plain = Predictor(model, settings={"refine": False}).predict(case)
    assert not np.array_equal(own.mask, plain.mask)
    assert np.array_equal(
        Predictor(model, settings={"refine": False}, refine=model).predict(case).mask, own.mask
    )
    mean, variance = (own.uncertainty[name] for name in ("et_mean", "et_variance"))
    assert np.array_equal(mean > 0, own.mask > 0)
    assert variance.max() > 0
    assert (variance <= mean * (1 - mean) + 1e-6).all()

    stock = stock_model(workspace, workspace / "stock", dataset=CLASSES, spacing=[4, 4, 4])
    before, after = (
        Predictor(stock, refine=refine, preset="fast").predict(case).mask for refine in (None, model)
    )
    assert np.array_equal(before > 0, after > 0)
    assert not np.array_equal(before, after)
    with pytest.raises(UserError, match="takes a model of DiffusionTrainer"):
        Predictor(model, refine=stock, folds=[0])


@pytest.mark.parametrize("label_based", [False, True])
def test_clean_up(label_based):
    labels = Labels.of_dataset(SCHEMES["brats2023"].describe(label_based=label_based))
    mask = np.zeros((9, 9, 9), np.uint8)
    mask[:3, :3, :3], mask[1, 1, :2], mask[3, 3, 3], mask[7, 7, 6:] = 2, 3, 2, 1
    members = [[v] for v in labels.values] if label_based else labels.regions().values()
    probabilities = np.stack([np.where(np.isin(mask, values), 0.7, 0.1) for values in members])
    for clean, size in ((cleanup.drop_small_components, 3), (cleanup.drop_small_et, 2)):
        clean(probabilities, labels, size)
        assert np.array_equal(labels.paint(probabilities), mask)
    cleanup.drop_small_components(probabilities, labels, 4)
    cleanup.drop_small_et(probabilities, labels, 3)
    mask[7], mask[1, 1, :2] = 0, 1
    assert np.array_equal(labels.paint(probabilities), mask)


@given(
    size=st.tuples(*[st.integers(1, 40)] * 3),
    patch=st.sampled_from([(16, 8, 24), (16, 16)]),
    divisor=st.sampled_from([4, 8, None]),
)
def test_fast_reaches_every_voxel_with_less_work(size, patch, divisor):
    torch.manual_seed(0)
    network = (torch.nn.Conv3d if len(patch) == 3 else torch.nn.Conv2d)(2, 3, 1)
    seen = []
    network.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape))
    volume, tiling = torch.randn(2, *size), Tiling(patch, 0.5, tuple(range(len(patch))))
    exact = predict_volume(network, volume, tiling, 3, precision="fp32")
    work = sum(shape.numel() for shape in seen)
    seen.clear()
    fast = TwoLooks(exclusive=False, divisor=divisor and (divisor,) * len(patch))
    assert torch.allclose(
        predict_volume(network, volume, tiling, 3, fast=fast, precision="fp32"), exact, atol=1e-5
    )
    assert sum(shape.numel() for shape in seen) <= 0.6 * work
    assert all(np.mod(shape[2:], divisor or patch).max() == 0 for shape in seen)


def test_scans_with_a_skull_are_refused(prepared, tmp_path, capsys):
    model = stock_model(prepared, tmp_path / "model", use_mask_for_norm=[True] * 4)
    scans = np.pad(phantom(7, (26, 28, 22))[0], [(0, 0), *[(3, 3)] * 3])
    outside = ndimage.distance_transform_edt(scans[0] == 0)
    level = scans.max((1, 2, 3), keepdims=True)
    skull = (level * np.select([outside == 0, outside <= 2, outside <= 3.5], [0, 0.05, 0.9])).astype(np.int16)
    for name, each in {"stripped": scans, "skull": scans + skull, "air": scans + 3}.items():
        case = write_case(tmp_path / name, scans=each)
        assert cli("predict", "-i", case, "-o", tmp_path / "out", "-m", model) == (name != "stripped")
        assert ("trained without the skull" in capsys.readouterr().err) == (name != "stripped")
    assert cli("predict", "-i", case, "-o", tmp_path / "out", "-m", model, "--no-skull-check") == 0
