import shutil

import nibabel as nib
import numpy as np
import pytest

from nnunet_ext.brats.phantoms import write_phantom
from nnunet_ext.files import write_json

from helpers import cli, load


@pytest.fixture
def download(empty_workspace):
    return empty_workspace / "download"


@pytest.fixture
def dataset(empty_workspace):
    return empty_workspace / "nnUNet_raw" / "Dataset007_BraTS"


def write_case(download, seed, name):
    edition = "brats2021" if name.startswith("BraTS2021") else "brats2023"
    folder = write_phantom(download / name, seed, edition, (16, 18, 14))
    return sorted(
        path.rename(path.with_name(path.name.replace(folder.name, name))) for path in folder.iterdir()
    )


def write_patients(download, count, visits):
    names = [f"BraTS-GLI-{patient:05d}-{visit:03d}" for patient in range(count) for visit in range(visits)]
    for seed, name in enumerate(names):
        write_case(download, seed, name)
    return names


def fold_of(dataset):
    folds = load(dataset / "splits_final.json")
    cases = sorted(path.name.removesuffix(".nii.gz") for path in dataset.glob("labelsTr/*"))
    assert all(sorted(fold["train"] + fold["val"]) == cases for fold in folds)
    assert sorted(case for fold in folds for case in fold["val"]) == cases
    return {case: number for number, fold in enumerate(folds) for case in fold["val"]}


@pytest.mark.parametrize("masked", ["BraTS2021_00001", "BraTS-GLI-00002-000"])
def test_one_scan_in_two_editions_is_imported_once_with_its_mask(download, dataset, capsys, masked):
    files = write_case(download, 0, "BraTS2021_00001")
    for path in files:
        image = nib.load(path).as_reoriented([[1, -1], [0, -1], [2, 1]])
        nib.save(nib.Nifti1Image(image.get_fdata(dtype=np.float32), image.affine), path)
    files += write_case(download, 0, "BraTS-GLI-00002-000")
    next(path for path in files if "seg" in path.name and masked not in path.name).unlink()
    assert cli("import", download, "-d", 7) == 0
    assert f"it has the same scans as {masked}" in capsys.readouterr().out
    assert [path.name.startswith(masked) for path in dataset.glob("*/*")] == [True] * 5


def test_repeat_scans_share_a_fold(download, dataset):
    names = write_patients(download, 6, visits=2)
    assert cli("import", download, "-d", 7) == 0
    fold = fold_of(dataset)
    assert [fold[name] for name in names[::2]] == [fold[name] for name in names[1::2]]
    assert len(set(fold.values())) == 5


def test_visits_in_folders_of_their_own_share_a_fold(download, dataset):
    for seed in range(6):
        (folder := download / f"P{seed // 2}" / f"week-{seed % 2}").mkdir(parents=True)
        for path in write_case(download, seed, f"case{seed}"):
            path.rename(folder / path.name.partition("-")[2])
    assert cli("import", download, "-d", 7, "--scheme", "brats2023") == 0
    fold = fold_of(dataset)
    assert [fold[f"P{n}_week-0"] for n in range(3)] == [fold[f"P{n}_week-1"] for n in range(3)]


def test_content_links_patients_whose_names_do_not(download, dataset):
    names = write_patients(download, 5, visits=1)
    # A later visit of patient 0, whose first is a duplicate under this name; and a case that shares one T2.
    write_case(download, 0, "BraTS-GLI-00077-000")
    write_case(download, 77, "BraTS-GLI-00077-001")
    shutil.copy(next(download.rglob(f"{names[1]}-t2w*")), write_case(download, 88, "BraTS-GLI-00088-000")[-1])
    assert cli("import", download, "-d", 7) == 0
    fold = fold_of(dataset)
    assert fold["BraTS-GLI-00077-001"] == fold[names[0]]
    assert fold["BraTS-GLI-00088-000"] == fold[names[1]]
    assert len({fold[name] for name in names}) == 5


@pytest.mark.parametrize("packed", [False, True])
def test_the_sources_split_is_kept(download, dataset, capsys, packed):
    a0, a1, b0, b1, c0, c1 = write_patients(download, 3, visits=2)
    write_json(
        download / "splits_final.json",
        [{"train": [f"{a1} ", a0, c0, c1], "val": [f" {b1.lower()}.nii.gz", b0]}],
    )
    next(download.rglob(f"{b0}-t1c*")).unlink()
    source = shutil.make_archive(download, "zip", download) if packed else download
    assert cli("import", source, "-d", 7, "--skip-bad") == 0
    assert load(dataset / "splits_final.json") == [{"train": [a1, a0, c0, c1], "val": [b1]}]
    assert "1 folds, not 5" in capsys.readouterr().out


@pytest.mark.parametrize("split", [{"train": []}, [{"train": ["other"], "val": ["names"]}]])
def test_a_split_that_does_not_fit_is_refused_not_replaced(download, dataset, capsys, split):
    write_patients(download, 2, visits=2)
    write_json(download / "splits_final.json", split)
    assert cli("import", download, "-d", 7) == 1
    assert "splits_final.json" in capsys.readouterr().err
    assert not dataset.exists()


def test_a_split_among_the_preprocessed_data_is_left_alone(download, empty_workspace):
    write_patients(download, 2, visits=2)
    (folder := empty_workspace / "nnUNet_preprocessed" / "Dataset007_BraTS").mkdir(parents=True)
    write_json(folder / "splits_final.json", ["mine"])
    assert cli("import", download, "-d", 7) == 1
    assert load(folder / "splits_final.json") == ["mine"]


def test_labelled_test_cases_stay_out_of_training(download, dataset):
    train, test = write_patients(download, 2, visits=1)
    assert cli("import", download, "-d", 1) == 0
    source = dataset.with_name("Dataset001_BraTS")
    (source / "labelsTs").mkdir()
    for path in list(source.glob(f"*Tr/{test}*")):
        path.rename(source / path.parent.name.replace("Tr", "Ts") / path.name)
    assert cli("import", source, "-d", 7) == 0
    places = {(path.parent.name, path.name[: len(test)]) for path in dataset.glob("*/*")}
    assert places == {("imagesTr", train), ("labelsTr", train), ("imagesTs", test), ("labelsTs", test)}
