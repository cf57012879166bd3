"""No patient is on both sides of a fold, or in both the training set and the test set."""

import itertools
from dataclasses import replace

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
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from nnunet_ext.brats.cases import find_cases
from nnunet_ext.brats.fingerprints import compute_fingerprint, find_similar_pairs
from nnunet_ext.brats.patients import group_patients
from nnunet_ext.brats.volumes import read_volume
from nnunet_ext.evaluation.comparison import compare
from nnunet_ext.files import write_json

from helpers import cli, load


def read_validation_sets(workspace):
    return sorted(fold["val"] for fold in load(get_dataset(workspace) / "splits_final.json"))


@pytest.mark.parametrize(
    ("pattern", "visits"),
    [
        ("sub-0{}_ses-{}_space-SRI", "12"),
        ("P{}_Timepoint_{}_brain", "12"),
        ("RHUH-000{}_{}", "012"),
        ("P{}_{}", ["preop", "postop"]),
        ("P{}_week-{}", ["001-1", "001-2", "044"]),
        ("P{}{}", ["", "a", "b"]),
        ("GBM{}-{}", ["first", "second", "20190103"]),
        ("site1_00{}_{}", "AB"),
        ("Study2021_00{}_{}", "12"),
        ("{1}_P{0}", ["preop", "postop", "time2"]),
        ("TCGA-02-000{}_{}", ["1996.08.23", "1997.01.02"]),
        ("Brats18_TCIA02_13{}_{}", "12"),
        ("BraTS2021_0000{}{}", ["", "_rescan"]),
    ],
)
def test_visits_are_grouped_and_patients_are_not(pattern, visits):
    expected = {pattern.format(patient, visit): patient for patient in range(6) for visit in visits}
    patient_ids = group_patients(expected)
    for first, second in itertools.combinations(expected, 2):
        assert (patient_ids[first] == patient_ids[second]) == (expected[first] == expected[second])


@pytest.mark.parametrize(
    "pattern",
    ["hippocampus_{1}{0:02d}", "site{1}_{0:03d}", "3T_case{1}{0}", "glioma_preop_{1}{0}", "H{1}_{0}"],
)
def test_numbered_cohorts_are_not_patients(pattern):
    cases = [pattern.format(number, cohort) for number in range(30) for cohort in (1, 2)]
    assert len(set(group_patients(cases).values())) == len(set(cases))


@given(
    numbers=st.sets(st.integers(0, 999), min_size=2, max_size=6),
    prefix=st.sampled_from(["P", "GBM-", "patient_", ""]),
    suffixes=st.sets(st.from_regex(r"[-_ .][a-oq-z0-9_-]{1,8}", fullmatch=True), min_size=2, max_size=4),
)
def test_any_suffix_after_a_numbered_stem_is_a_visit(numbers, prefix, suffixes):
    patient_ids = group_patients([f"{prefix}{number}{suffix}" for number in numbers for suffix in suffixes])
    assert set(patient_ids.values()) == {f"{prefix}{number}" for number in numbers}


@pytest.mark.parametrize(
    ("prefixes", "expected"),
    [
        ("P1/2019-01-03/ P1/2020-02-02/ P2/2019-01-03/", "P1_2019-01-03 P1_2020-02-02 P2_2019-01-03"),
        ("Ames/preop/ Ames/postop/ Bell/preop/", "Ames_postop Ames_preop Bell_preop"),
        ("P1/1/ P1/2/ P2/1/", "P1_1 P1_2 P2_1"),
        ("gbm1/E77/ gbm1/E91/ gbm2/E95/", "E77 E91 E95"),
        (
            "Patient-001/week-000-1/ Patient-001/week-044/ Patient-002/week-000-1/",
            "Patient-001_week-000-1 Patient-001_week-044 Patient-002_week-000-1",
        ),
    ],
)
def test_visit_directories_keep_their_patient(empty_workspace, capsys, prefixes, expected):
    write_cases(empty_workspace / "source", prefixes.split())
    assert run_import(empty_workspace) == 0
    first, second, other = expected.split()
    assert read_validation_sets(empty_workspace) == [[first, second], [other]]
    output = capsys.readouterr().out
    assert f": {first}, {second}\n" in output
    assert "2 folds, not 5" in output


def test_stated_patients_override_names_through_to_compare(empty_workspace, capsys):
    write_cases(empty_workspace / "source", ["H1_a_", "H1_b_", "001_"])
    (table := empty_workspace / "patients.csv").write_text("case;patient\nH1_a;x\nH1_c;y\n1;y\n")
    assert run_import(empty_workspace, "--patients", table) == 1
    assert "unknown case 'H1_c' and omits 'H1_b'" in capsys.readouterr().err
    table.write_text(table.read_text().replace("H1_c", "H1_b"))
    assert run_import(empty_workspace, "--patients", table) == 0
    assert read_validation_sets(empty_workspace) == [["001", "H1_b"], ["H1_a"]]
    scores = empty_workspace / "scores.csv"
    assert (
        cli(
            "evaluate",
            get_dataset(empty_workspace),
            empty_workspace / "source",
            "-o",
            scores,
            "--scheme",
            "brats2023",
        )
        == 0
    )
    assert compare({"model": scores}).patient_ids == {"001": "y", "H1_a": "x", "H1_b": "y"}


def test_three_cases_get_three_folds(empty_workspace):
    write_cases(empty_workspace / "source", ["P1_", "P2_", "P3_"])
    assert run_import(empty_workspace) == 0
    assert read_validation_sets(empty_workspace) == [["P1"], ["P2"], ["P3"]]


def test_one_patient_is_not_split(empty_workspace, capsys):
    write_cases(empty_workspace / "source", [f"P1_{visit}_" for visit in range(5)])
    assert run_import(empty_workspace) == 1
    assert "all 5 training cases are of patient P1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "prefixes",
    [
        ["train/A/", "test/B/"],
        ["x_TrainingData/A_", "x_ValidationData/B_"],
        ["train_test/Training/A_", "train_test/held-out/more/B_"],
        ["latest/A_", "test_set/B_"],
    ],
)
def test_a_test_directory_is_held_out(empty_workspace, prefixes):
    write_cases(empty_workspace / "source", prefixes)
    assert run_import(empty_workspace) == 0
    assert (list_cases(empty_workspace), list_cases(empty_workspace, "imagesTs")) == (["A"], ["B"])
    assert (get_dataset(empty_workspace) / "labelsTs" / "B.nii.gz").exists()


def test_no_patient_is_in_both_sets(empty_workspace, capsys):
    write_cases(empty_workspace / "source", ["train/P1_a_", "test/P1_b_", "train/P2_a_"])
    write_case(empty_workspace / "source", "train/P2_b_", 3, ROLES[:4])
    assert run_import(empty_workspace) == 1
    assert "P1_a: this training case is of the same patient as the test case P1_b" in capsys.readouterr().err
    assert run_import(empty_workspace, "--skip-bad") == 0
    assert (list_cases(empty_workspace), list_cases(empty_workspace, "imagesTs")) == (["P2_a"], ["P1_b"])
    assert "Left out P2_b" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("folds", "cause"),
    [
        ([("P1_a P2", "P1_b")], "validates P1_b and trains on P1_a"),
        ([("P1_a P1_b P2", "P2")], "validates P2 and trains on P2"),
        ([("P1_a", "P2")], "no fold uses P1_b"),
        ([("P1_a P1_b", "P2"), ("P2", "P1_a P1-b")], "unknown case 'P1-b' and omits P1_b"),
    ],
)
def test_a_faulty_supplied_split_is_refused(empty_workspace, capsys, folds, cause):
    write_cases(empty_workspace / "source", ["P1_a_", "P1_b_", "P2_"])
    splits = [{"train": train.split(), "val": val.split()} for train, val in folds]
    write_json(empty_workspace / "source" / "splits_final.json", splits)
    assert run_import(empty_workspace, "--skip-bad") == 1
    assert cause in capsys.readouterr().err


def compute_z_scores(voxels):
    brain = voxels[voxels != 0]
    return np.where(voxels != 0, (voxels - brain.mean()) / brain.std(), 0)


RESCALINGS = [
    compute_z_scores,
    lambda voxels: np.round(voxels / voxels.max() * 255),
    lambda voxels: voxels * 1.7,
]


@pytest.mark.parametrize("rescale", RESCALINGS)
def test_a_rescaled_copy_is_the_same_patient(empty_workspace, rescale):
    write_cases(source := empty_workspace / "source", ["A_", "B_", "C_"])
    for role, voxels in zip(ROLES, make_volumes(0), strict=True):
        save_volume(source / f"C_{role}.nii.gz", (voxels if role == "seg" else rescale(voxels))[::-1])
    assert run_import(empty_workspace) == 0
    assert read_validation_sets(empty_workspace) == [["A", "C"], ["B"]]


def test_real_cases_match_only_their_own_resampled_copy(real_data):
    cases, _ = find_cases([real_data / "brats-2mm"])
    assert len(set(group_patients([case.name for case in cases]).values())) == len(cases)
    scans = {case.name: read_volume(case.file("T2")) for case in cases}
    scan = scans[cases[0].name]
    scans["copy"] = replace(scan, voxels=ndimage.zoom(scan.voxels * 0.3, 1.2))
    fingerprints = {name: compute_fingerprint(scan) for name, scan in scans.items()}
    assert find_similar_pairs(fingerprints) == [(cases[0].name, "copy")]
