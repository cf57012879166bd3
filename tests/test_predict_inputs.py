"""`predict` on scans that differ from the training data: content, skull, rim, orientation and size."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from nnunet_ext.brats.cases import find_cases
from nnunet_ext.brats.phantoms import phantom
from nnunet_ext.brats.scans import read_scans
from nnunet_ext.brats.volumes import Volume
from nnunet_ext.errors import UserError
from nnunet_ext.inference.batch import predict_cases
from nnunet_ext.inference.plausibility import check_scans
from nnunet_ext.inference.predictor import Predictor
from nnunet_ext.inference.rim import find_rim

from helpers import cli, voxels
from stock_models import stock_model
from test_predict import SHAPE, write_case

STRIPPED = {"use_mask_for_norm": [True] * 4}
BRATS_PLANS = {
    "original_median_shape_after_transp": [140, 171, 137],
    "original_median_spacing_after_transp": [1] * 3,
}


def add_skull(scans, voxel_mm):
    distance = ndimage.distance_transform_edt(scans[0] == 0) * voxel_mm
    levels = np.array([np.median(scan[scan != 0]) for scan in scans])[:, None, None, None]
    return scans + levels * np.select([distance == 0, distance <= 6, distance <= 12], [0, 0.1, 1.3])


def z_score(scan):
    brain = scan != 0
    return (scan - scan[brain].mean()) / scan[brain].std() * brain


def test_wrong_content_fails_and_an_unchecked_mask_is_not_kept(prepared, tmp_path, capsys):
    model = stock_model(prepared, tmp_path / "model")
    case = write_case(tmp_path / "in", scans=phantom(1, (36, 38, 30))[0][[1, 0, 2, 3]])
    command = "predict", "-i", case, "-o", tmp_path / "out", "-m", model, "--preset", "fast"
    assert cli(*command, "--no-content-check") == 0
    assert cli(*command) == 1
    assert "x_t1.nii.gz) looks like a T1ce" in capsys.readouterr().err
    assert not (tmp_path / "out" / "x.nii.gz").exists()


def test_skull_check_option_gives_no_wrong_mask(prepared, tmp_path):
    model, scans = stock_model(prepared, tmp_path / "model", **STRIPPED), phantom(7, (36, 38, 30))[0]
    head = write_case(tmp_path / "head", scans=add_skull(np.pad(scans, [(0, 0), *[(4, 4)] * 3]), 3))
    for skull_check in (True, False):
        predictor = Predictor(model, skull_check=skull_check, preset="fast")
        with pytest.raises(UserError, match="trained without the skull") as refusal:
            predictor.predict(head)
        assert "no-skull-check" not in str(refusal.value)
    masks = [predictor.predict(write_case(tmp_path / str(n), scans=scans - n)).mask for n in (0, 300)]
    assert np.array_equal(*masks)


def test_real_z_scored_scans_pass_and_skulls_do_not(real_data):
    for case in find_cases([real_data / "brats-2mm"])[0]:
        if case.name in ("BraTS-SSA-00117-000", "BraTS2021_01477"):
            t1 = read_scans(case, ["T1"])["T1"]
            check_scans({"T1": Volume(Path(), z_score(t1.voxels), t1.affine, None)}, BRATS_PLANS)
            head = add_skull(np.pad(t1.voxels, 6)[None], 2)[0]
            for each in (head, z_score(head)):
                with pytest.raises(UserError, match="skull"):
                    check_scans({"T1": Volume(Path(), each, t1.affine, None)}, BRATS_PLANS, lenient=True)


@given(seed=st.integers(0, 99), shift=st.tuples(*[st.floats(0.1, 0.9)] * 3))
def test_rim_is_found_only_after_interpolation(seed, shift):
    scans = phantom(seed, SHAPE, tumour=False)[0]
    assert not find_rim(scans).any()
    assert not find_rim([z_score(scan) for scan in scans]).any()
    brain_fraction = ndimage.shift((scans[0] != 0).astype(float), shift, order=1)
    rim = find_rim([ndimage.shift(scan, shift, order=1) for scan in scans])
    assert rim[(brain_fraction > 0.01) & (brain_fraction < 0.3)].mean() > 0.95
    assert rim[brain_fraction > 0.7].mean() < 0.002


def test_rim_does_not_change_the_prediction(prepared, tmp_path):
    predictor = Predictor(stock_model(prepared, tmp_path / "model", **STRIPPED), preset="fast")
    scans = phantom(7, SHAPE)[0]
    with_rim = np.where(
        scans != 0,
        scans,
        ndimage.grey_dilation(scans, footprint=ndimage.generate_binary_structure(3, 1)[None]) // 5,
    )
    clean, rimmed = (
        predictor.predict(write_case(tmp_path / str(n), scans=each))
        for n, each in enumerate([scans, with_rim])
    )
    assert np.array_equal(clean.mask, rimmed.mask)


def test_scans_are_reoriented_to_the_training_order(prepared, empty_workspace):
    tmp_path = empty_workspace
    model = stock_model(prepared, tmp_path / "model", plans={"image_reader_writer": "SimpleITKIO"})
    lps, pil = write_case(tmp_path / "lps", spacing=(3, 3.5, 2.5)), tmp_path / "pil"
    pil.mkdir()
    turn = nib.orientations.ornt_transform(*map(nib.orientations.axcodes2ornt, ("LPS", "PIL")))
    for path in lps.iterdir():
        nib.save(nib.load(path).as_reoriented(turn), pil / path.name)

    def masks_agree():
        predictor = Predictor(model, preset="fast")
        return np.array_equal(
            nib.apply_orientation(predictor.predict(lps).mask, turn), predictor.predict(pil).mask
        )

    with pytest.warns(UserWarning, match="axis order .* is unknown"):
        assert not masks_agree()
    (model / "fold_0" / "validation").mkdir()
    (model / "fold_0" / "validation" / "a.nii.gz").symlink_to(lps / "x_t1.nii.gz")
    assert masks_agree()
    assert not Predictor(model).list_warnings()


def test_single_slice_is_predicted_in_2d_and_refused_in_3d(prepared, tmp_path):
    case = write_case(tmp_path / "in", spacing=(3, 3, 1), scans=phantom(7, SHAPE)[0][..., 13:14])
    models = {name: stock_model(prepared, tmp_path / name, name, **STRIPPED) for name in ("2d", "3d_fullres")}
    assert predict_cases(Predictor(models["2d"]), case, tmp_path / "out").predicted == ["x"]
    assert voxels(tmp_path / "out" / "x.nii.gz").shape == (30, 34, 1)
    with pytest.raises(UserError, match="too few for this 3-D model"):
        Predictor(models["3d_fullres"]).predict(case)
