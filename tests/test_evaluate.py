import csv
import shutil
import sys

import nibabel as nib
import numpy as np
import pytest

from nnunet_ext.brats.phantoms import phantom, write_phantom
from nnunet_ext.brats.schemes import SCHEMES
from nnunet_ext.files import write_json

from helpers import cli, stock

SHAPE = (20, 22, 18)
CASES = ["BraTS-GLI-90001-000", "BraTS2021_90000", "BraTS2021_90002"]


def rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def folders(empty_workspace):
    """A download of two editions, and its own masks as nnU-Net's converter would number them, turned."""
    download, predictions = empty_workspace / "download", empty_workspace / "predictions"
    predictions.mkdir()
    for seed in range(3):
        case = write_phantom(download, seed, ("brats2021", "brats2023")[seed % 2], SHAPE)
        mask = SCHEMES["brats2023"].translate(phantom(seed, SHAPE)[1], SCHEMES["msd"])
        image = nib.Nifti1Image(mask, nib.load(next(case.iterdir())).affine)
        nib.save(image.as_reoriented([[1, -1], [2, 1], [0, -1]]), predictions / f"{case.name}.nii.gz")
    write_json(predictions / "dataset.json", SCHEMES["msd"].describe(label_based=False))
    return download, predictions, "-o", empty_workspace / "out" / "scores.csv"


def assert_perfect(table, cases=CASES):
    assert [(row["case"], row["region"]) for row in rows(table)] == [
        (c, r) for c in cases for r in ("WT", "TC", "ET")
    ]
    assert {(row["dice"], row["hd95"], row["nsd"], row["lesion_dice"]) for row in rows(table)} == {
        ("1", "0", "1", "1")
    }
    assert all(float(row["reference_ml"]) > 0 for row in rows(table))


def test_the_same_masks_in_another_scheme_and_orientation_score_one(folders):
    assert cli("evaluate", *folders) == 0
    assert_perfect(folders[-1])
    assert rows(folders[-1])[0]["hd95_definition"] == "brats"


def test_both_sides_may_be_archives(folders):
    archives = [
        shutil.make_archive(side, kind, side) for side, kind in zip(folders, ("gztar", "zip"), strict=False)
    ]
    assert cli("evaluate", *archives, *folders[2:]) == 0
    assert_perfect(folders[-1])
    assert rows(folders[-1])[0]["prediction_file"] == f"../predictions.zip/{CASES[0]}.nii.gz"


def test_references_may_be_a_labelstr_or_one_file(folders, empty_workspace):
    download, predictions, *output = folders
    cli("import", download, "-d", 1)
    assert cli("evaluate", next(empty_workspace.glob("nnUNet_raw/*/labelsTr")), predictions, *output) == 0
    assert_perfect(output[1])
    renamed = (predictions / f"{CASES[1]}.nii.gz").rename(predictions / "mine.nii.gz")
    assert cli("evaluate", next(download.rglob(f"{CASES[1]}_seg*")), renamed, *output) == 0
    assert_perfect(output[1], CASES[1:2])


def test_unsettled_values_name_the_option_that_settles_them(folders, capsys):
    _, predictions, *output = folders
    assert cli("evaluate", *folders, "--prediction-scheme", "brats2023") == 1
    assert "contradicts" in capsys.readouterr().err
    (predictions / "dataset.json").unlink()
    assert cli("evaluate", *folders) == 1
    assert "Give --prediction-scheme" in capsys.readouterr().err
    assert cli("evaluate", predictions, predictions, *output) == 1
    assert "Give --scheme" in capsys.readouterr().err
    assert cli("evaluate", *folders, "--prediction-scheme", "msd") == 0
    assert_perfect(output[1])


def test_every_bad_case_is_named_at_once(folders, capsys):
    files = [folders[1] / f"{case}.nii.gz" for case in CASES]
    files[0].unlink()
    for file, change in ((files[1], lambda v: v[1:]), (files[2], lambda v: v * 2)):
        image = nib.load(file)
        nib.save(nib.Nifti1Image(change(np.asanyarray(image.dataobj)), image.affine), file)
    assert cli("evaluate", *folders) == 1
    lines = capsys.readouterr().err.splitlines()
    for case, cause in zip(CASES, ("no prediction", "Resample", "holds the labels [4"), strict=True):
        assert any(line.strip().startswith(case) and cause in line for line in lines)
    assert not folders[-1].exists()


def test_cases_on_one_side_only_are_listed(folders, capsys):
    (folders[1] / f"{CASES[0]}.nii.gz").rename(folders[1] / "other.nii.gz")
    assert cli("evaluate", *folders, "--only-predicted") == 0
    output = capsys.readouterr().out
    assert "lack of a reference: other" in output
    assert f"lack of a prediction: {CASES[0]}" in output
    assert_perfect(folders[-1], CASES[1:])


def test_the_track_follows_the_names(folders):
    _, predictions, *output = folders
    shutil.copy(predictions / f"{CASES[0]}.nii.gz", met := predictions / "BraTS-MET-00001-000.nii.gz")
    assert cli("evaluate", met, met, *output) == 0
    assert rows(output[1])[0]["track"] == "met"
    assert cli("evaluate", predictions, predictions, *output) == 1


def test_neither_command_loads_torch(folders):
    commands = [
        ["evaluate", *map(str, folders)],
        ["compare", f"a={folders[-1]}", "-o", str(folders[-1].parent)],
    ]
    code = "import sys; from nnunet_ext.cli.main import main; "
    code += f"print(*map(main, {commands}), 'torch' in sys.modules)"
    assert stock(f'{sys.executable} -c "{code}"').stdout.endswith("0 0 False\n")
    assert "data:image/png" in (folders[-1].parent / "report.html").read_text()  # the scans were found


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gli", "--scheme brats2021"),
        ("gli-2023-labels", "--scheme brats2021 --prediction-scheme brats2023"),
        ("met", "--scheme brats2023"),
    ],
)
def test_equals_the_official_scorer(real_data, tmp_path, name, options):
    folder, table = real_data / "scoring" / name, tmp_path / "scores.csv"
    assert cli("evaluate", folder / "reference", folder / "prediction", "-o", table, *options.split()) == 0
    ours = {(row["case"], row["region"]): row for row in rows(table)}
    official = [row for row in rows(folder.parent / "expected.csv") if row.pop("set") == name]
    assert len(official) == len(ours)
    for row in official:
        got = ours[row.pop("case"), row.pop("region")]
        for column, value in row.items():
            assert float(got[column]) == pytest.approx(float(value), abs=1e-3 if "hd95" in column else 1e-5)
