"""The file names of public collections, and sources in which a file or a case could go unnoticed."""

import os
import shutil
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from case_files import (
    AFFINE,
    ROLES,
    get_dataset,
    list_cases,
    make_volumes,
    run_import,
    save_volume,
    write_cases,
)

from nnunet_ext.brats import importing
from nnunet_ext.brats.cases import group_files
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.folders import evaluate

from helpers import cli, voxels


@pytest.mark.parametrize(
    ("expected_name", "pattern", "roles", "unmatched"),
    [
        (
            "sub-01",
            "{}.nii.gz",
            "sub-01_run-1_T1w sub-01_ce-gadolinium_run-1_T1w sub-01_acq-tse_T2w sub-01_FLAIR "
            "derivatives/manual/sub-01_desc-tumor_dseg",
            "derivatives/fmriprep/sub-01_dseg derivatives/fmriprep/sub-01_desc-brain_mask",
        ),
        (
            "sub-01_ses-1_space-SRI",
            "sub-01_ses-1_{}.nii",
            "space-SRI_T1w ce-gd_space-SRI_T1w space-SRI_T2w space-SRI_FLAIR label-lesion_mask",
            "run-2_T1w",
        ),
        (
            "TCGA-02-0006_1996.08.23",
            "TCGA-02-0006_1996.08.23_{}.nii.gz",
            "t1 t1Gd t2 flair GlistrBoost_ManuallyCorrected",
            "GlistrBoost",
        ),
        (
            "Patient-001_week-000-1",
            "Patient-001/week-000-1/{}.nii.gz",
            "T1 CT1 T2 FLAIR seg",
            "HD-GLIO-AUTO-segmentation/registered/segmentation",
        ),
        ("A", "A{}", "_t1.nrrd _t1ce.mha _t2.nrrd _flair.NRRD .seg.nrrd", "_t1.mgz"),
    ],
)
def test_collection_names_give_one_case(tmp_path, expected_name, pattern, roles, unmatched):
    role_paths, other_paths = (
        [tmp_path / pattern.format(name) for name in names.split()] for names in (roles, unmatched)
    )
    (case,), unmatched_paths = group_files(sorted(role_paths + other_paths), None)
    assert case.name == expected_name
    assert [case.file(role) for role in ("T1", "T1ce", "T2", "FLAIR", "mask")] == role_paths
    assert sorted(unmatched_paths) == sorted(other_paths)


def test_complete_bids_runs_remain_separate_cases():
    names = [f"/sub-01_run-{run}_{role}.nii" for run in "12" for role in ("T1w", "ce-gd_T1w", "T2w", "FLAIR")]
    assert [case.name for case in group_files(list(map(Path, names)), None)[0]] == [
        "sub-01_run-1",
        "sub-01_run-2",
    ]


@pytest.mark.parametrize("prefixes", [["P1/P1_", "P2/P2_"], ["P1/week-1/", "P2/week-1/"]])
def test_a_case_directory_without_images_is_a_bad_case(empty_workspace, capsys, prefixes):
    write_cases(source := empty_workspace / "source", prefixes)
    for name in ("P3", "notes"):
        (source / name).mkdir()
    assert run_import(empty_workspace) == 1
    assert capsys.readouterr().err.splitlines()[1:] == [
        f"  P3: {source / 'P3'} holds no NIfTI, NRRD or MHA file."
    ]
    with pytest.raises(UserError, match="P3 holds no"):
        evaluate(source, source, scheme="brats2023")
    assert run_import(empty_workspace, "--skip-bad") == 0
    assert "Left out P3" in capsys.readouterr().out


def test_a_name_that_is_not_utf8_is_percent_encoded(empty_workspace):
    name = os.fsdecode(b"M\xfcller")
    write_cases(source := empty_workspace / "source", [f"{name}/"])
    save_volume(source / name / "notes.nii.gz", make_volumes(0)[0])
    assert run_import(empty_workspace) == 0
    assert list_cases(empty_workspace) == ["M%FCller"]
    scores = empty_workspace / "scores.csv"
    assert cli("evaluate", source, get_dataset(empty_workspace), "-o", scores, "--scheme", "brats2023") == 0
    assert "M%FCller,WT,1," in scores.read_text(encoding="utf-8")


@pytest.mark.parametrize("other_name", ["BraTS", "Other"])
def test_of_two_concurrent_imports_one_fails(empty_workspace, monkeypatch, capsys, other_name):
    write_cases(empty_workspace / "source", ["A_"])
    write_patient_table = importing.write_patient_table

    def finish_other_import(*args):
        monkeypatch.setattr(importing, "write_patient_table", write_patient_table)
        assert run_import(empty_workspace, "--name", other_name) == 0

    monkeypatch.setattr(importing, "write_patient_table", finish_other_import)
    assert run_import(empty_workspace) == 1
    assert "dataset 7 exists already" in capsys.readouterr().err
    assert [path.name for path in (empty_workspace / "nnUNet_raw").iterdir()] == [f"Dataset007_{other_name}"]


@pytest.mark.parametrize("form", [".nrrd", ".mha", "NaN background", "mirrored qform", "metres"])
def test_stored_files_are_plain_nifti_on_one_grid(empty_workspace, form):
    write_cases(source := empty_workspace / "source", ["A_"])
    for role, volume in zip(ROLES, make_volumes(0), strict=True):
        path, image = source / f"A_{role}.nii.gz", nib.Nifti1Image(volume, AFFINE)
        if form.startswith("."):
            SimpleITK.WriteImage(SimpleITK.ReadImage(path), source / f"A_{role}{form}")
            path.unlink()
            continue
        if form == "mirrored qform":
            image.set_qform(AFFINE @ np.diag([-1, 1, 1, 1]), 1)
        elif form == "metres":
            image = nib.Nifti1Image(volume, np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE)
            image.header.set_xyzt_units("meter")
        elif role != "seg":
            image = nib.Nifti1Image(np.where(volume > 0, volume, np.nan), AFFINE)
        nib.save(image, path)
    assert run_import(empty_workspace) == 0
    paths = sorted(get_dataset(empty_workspace).glob("*Tr/*"))
    for path, expected in zip(paths, make_volumes(0), strict=True):
        assert np.array_equal(voxels(path), expected)
        assert np.allclose(nib.load(path).affine, AFFINE)
    assert len({SimpleITK.ReadImage(path).GetDirection() for path in paths}) == 1


def test_import_checks_the_content_of_scans(empty_workspace, real_data, capsys):
    (source := empty_workspace / "source").mkdir()
    for role, file_role in zip(ROLES, ("t1", "t1ce", "flair", "t2", "seg"), strict=True):
        (source / f"A_{role}.nii.gz").symlink_to(
            next(real_data.glob(f"brats-2mm/*/*01477/*_{file_role}.nii.gz"))
        )
    assert run_import(empty_workspace, scheme="brats2021") == 1
    assert "looks like a FLAIR" in capsys.readouterr().err
    assert run_import(empty_workspace, "--no-content-check", scheme="brats2021") == 0


@pytest.mark.parametrize("archive_format", ["zip", "zstdtar"])
def test_archive_gives_result_of_its_directory(empty_workspace, capsys, archive_format):
    write_cases(packed := empty_workspace / "packed", ["P1/P1_", "P2/P2_"])
    for path, suffix in zip(sorted(packed.glob("P2/*"))[:2], (".nrrd", ".mha"), strict=True):
        SimpleITK.WriteImage(SimpleITK.ReadImage(path), str(path).replace(".nii.gz", suffix))
        path.unlink()
    (packed / "P3").mkdir()
    shutil.make_archive(empty_workspace / "source" / "cases", archive_format, packed)
    assert run_import(empty_workspace, "--skip-bad") == 0
    assert "Left out P3" in capsys.readouterr().out
    assert list_cases(empty_workspace) == ["P1", "P2"]


def test_damaged_zstd_zip_is_named(empty_workspace, capsys):
    (source := empty_workspace / "source").mkdir()
    with zipfile.ZipFile(archive := source / "cases.zip", "w", zipfile.ZIP_ZSTANDARD) as opened:
        opened.writestr("A_t1.nii", bytes(999))
    archive.write_bytes(
        archive.read_bytes().replace(b"\x28\xb5\x2f\xfd", bytes(4))
    )  # the frame's magic number
    assert run_import(empty_workspace) == 1
    assert "cannot unpack" in capsys.readouterr().err
