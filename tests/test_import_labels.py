"""Only tumour masks are taken as labels, and their values are read as what they mean."""

import numpy as np
import pytest
from case_files import (
    ROLES,
    get_dataset,
    list_cases,
    make_volumes,
    run_import,
    save_volume,
    write_case,
    write_cases,
)

from nnunet_ext.brats.mask_checks import find_exchanged_labels, measure_exposure
from nnunet_ext.brats.phantoms import phantom
from nnunet_ext.brats.schemes import SCHEMES, scheme_of_dataset
from nnunet_ext.brats.volumes import read_mask
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.comparison import compare
from nnunet_ext.evaluation.folders import evaluate
from nnunet_ext.evaluation.report.layout import result_lines
from nnunet_ext.files import write_json

from helpers import cli, load, voxels

EXCHANGED = np.uint8([0, 2, 1, 3, 4])


@pytest.mark.parametrize(
    "name",
    [
        "non-contrast-enhancing tumor",
        "unenhanced tumor",
        "not enhancing tumor",
        "NonEnhancing",
        "nCET",
        "tumor without enhancement",
    ],
)
def test_negated_enhancement_is_not_et(name):
    labels = {"background": 0, name: 1, "edema": 2, "enhancing tumor without necrosis": 3}
    assert scheme_of_dataset({"labels": labels}) == SCHEMES["brats2023"]


def test_two_enhancing_labels_are_refused():
    with pytest.raises(UserError, match="more than one"):
        scheme_of_dataset({"labels": {"barely enhancing": 1, "edema": 2, "enhancing": 3}})


def test_exchanged_values_are_refused_on_either_side(empty_workspace, capsys):
    name, source = "BraTS-GLI-00001-000", empty_workspace / "source"
    scans, mask = phantom(0)
    for role, volume in zip(ROLES, [*scans, EXCHANGED[mask]], strict=True):
        save_volume(source / f"{name}-{role}.nii.gz", volume)
    assert run_import(empty_workspace, "--skip-bad", scheme=None) == 1
    assert "necrosis encloses the oedema" in capsys.readouterr().err
    correct = save_volume(empty_workspace / "correct" / f"{name}.nii.gz", mask)
    with pytest.raises(UserError, match=r"encloses.*Give --scheme"):
        evaluate(source, correct, prediction_scheme="brats2023")
    with pytest.raises(UserError, match=r"encloses.*Give --prediction-scheme"):
        evaluate(correct, source, scheme="brats2023")
    assert run_import(empty_workspace, scheme="msd") == 0
    assert np.array_equal(voxels(get_dataset(empty_workspace) / "labelsTr" / f"{name}.nii.gz"), mask)


def test_real_masks_are_refused_only_when_exchanged(real_data):
    masks = {path.name: read_mask(path)[0].voxels for path in real_data.glob("brats-2mm/*/*/*seg.nii.gz")}

    def is_refused(mask):
        return bool(
            find_exchanged_labels({"case": measure_exposure(mask)}, {"case": SCHEMES["brats2023"]}, ())
        )

    assert not any(map(is_refused, masks.values()))
    assert sum(is_refused(EXCHANGED[mask]) for mask in masks.values()) >= 40


@pytest.mark.parametrize(
    ("name", "label_count", "is_refused"),
    [
        ("B_dseg", 3, True),
        ("masks/B_mask", 1, True),
        ("B_segmentation", 3, True),
        ("B_pveseg", 3, False),
        ("B_bet_seg", 1, False),
        ("derivatives/B_synthseg_seg", 3, False),
    ],
)
def test_anatomy_is_never_the_tumor_mask(empty_workspace, capsys, name, label_count, is_refused):
    write_case(source := empty_workspace / "source", "A_", 0)
    write_case(source, "B_", 1, ROLES[:4])
    t1 = make_volumes(1)[0]
    save_volume(source / f"{name}.nii.gz", ((t1 > 0) * (1 + t1 % label_count)).astype(np.uint8))
    assert run_import(empty_workspace) == is_refused
    if is_refused:
        assert "100% of the brain" in capsys.readouterr().err
        with pytest.raises(UserError, match="100% of the brain"):
            evaluate(source, source, scheme="brats2023")
    else:
        assert list_cases(empty_workspace) == ["A"]


@pytest.mark.parametrize(("scheme", "ignore_value"), [("brats2023", 4), ("brats2021", 5)])
def test_ignored_voxels_are_kept_by_import_and_not_scored(empty_workspace, scheme, ignore_value):
    source, true_mask = empty_workspace / "source", make_volumes(0)[-1]
    mask, prediction = SCHEMES["brats2023"].translate(true_mask, SCHEMES[scheme]), true_mask.copy()
    mask[:9], prediction[:9] = ignore_value, 3
    write_case(source, "A_", 0, mask=mask)
    labels = SCHEMES[scheme].describe(label_based=True)["labels"] | {"ignore": ignore_value}
    write_json(source / "dataset.json", {"labels": labels})
    assert run_import(empty_workspace, scheme=None) == 0
    dataset = get_dataset(empty_workspace)
    assert list(load(dataset / "dataset.json")["labels"].items())[-1] == ("ignore", 4)
    stored = voxels(dataset / "labelsTr" / "A.nii.gz")
    assert (stored[:9] == 4).all() and np.array_equal(stored[9:], true_mask[9:])
    prediction_path = save_volume(empty_workspace / "A.nii.gz", prediction)
    (case,) = evaluate(dataset, prediction_path, prediction_scheme="brats2023").cases
    assert [scores.dice for scores in case.regions.values()] == [1, 1, 1]
    assert case.regions["WT"].reference_ml == pytest.approx(np.count_nonzero(true_mask[9:]) * 0.027)


def test_binary_egd_masks_are_whole_tumors(empty_workspace, capsys):
    source, mask = empty_workspace / "source", make_volumes(0)[-1]
    write_case(source, "EGD-0001/", 0, ["T1", "T1GD", "T2", "FLAIR", "MASK"], np.sign(mask))
    assert run_import(empty_workspace, scheme="brats2023") == 1
    assert "only the value 1" in capsys.readouterr().err
    assert run_import(empty_workspace, scheme=None) == 0
    assert load(get_dataset(empty_workspace) / "dataset.json")["labels"] == {
        "background": 0,
        "whole tumor": 1,
    }
    prediction, scores = (
        save_volume(empty_workspace / "EGD-0001.nii.gz", mask),
        empty_workspace / "scores.csv",
    )
    for reference in (source, get_dataset(empty_workspace)):
        assert cli("evaluate", reference, prediction, "-o", scores, "--prediction-scheme", "brats2023") == 0
        assert [line[:14] for line in scores.read_text().splitlines()[1:]] == ["EGD-0001,WT,1,"]
    assert result_lines(compare({"model": scores}))[0].startswith("Mean Dice over WT (")


@pytest.mark.parametrize(
    ("directory", "marker"),
    [
        ("masks", ".receipts/B.json"),
        ("labels", "predict_from_raw_data_args.json"),
        ("masks/earlier_runs/1/seg", "x"),
        ("predictions", "x"),
    ],
)
def test_predictions_are_not_labels(empty_workspace, capsys, directory, marker):
    write_cases(source := empty_workspace / "source", ["A_"])
    write_case(source, "B_", 1, ROLES[:4])
    save_volume(source / directory / "B_seg.nii.gz", make_volumes(1)[-1])
    (source / directory / marker).parent.mkdir(exist_ok=True)
    (source / directory / marker).touch()
    assert run_import(empty_workspace) == 0
    assert (list_cases(empty_workspace), list_cases(empty_workspace, "imagesTs")) == (["A"], ["B"])
    assert "B_seg.nii.gz: " in capsys.readouterr().out
