"""`predict`'s output directory: users' files, a full disk, label values, and nnU-Net's tools on it."""

import errno
import shutil

import nibabel as nib
import numpy as np
import pytest
from nnunetv2.ensembling.ensemble import merge_files
from nnunetv2.postprocessing.remove_connected_components import (
    load_postprocess_save,
    remove_all_but_largest_component_from_segmentation,
)
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_ext.brats.phantoms import write_phantom
from nnunet_ext.brats.schemes import SCHEMES, scheme_of_dataset
from nnunet_ext.brats.volumes import Volume
from nnunet_ext.errors import UserError
from nnunet_ext.inference.batch import predict_cases
from nnunet_ext.inference.labels import Labels
from nnunet_ext.inference.predictor import Predictor

from helpers import load, voxels
from stock_models import CLASSES, stock_model
from test_predict import write_case

OLD, NEW = "BraTS2021_90000", "BraTS-GLI-90001-000"


@pytest.fixture
def predict(prepared, tmp_path):
    """Predicts `tmp_path / "in"` into `tmp_path / "out"`, with a model imported from BraTS 2021."""
    for seed, edition in enumerate(["brats2021", "brats2023"]):
        write_phantom(tmp_path / "in", seed, edition, (20, 22, 18))
    model = stock_model(prepared, tmp_path / "model", dataset={"nnunet_ext": {"source_scheme": "brats2021"}})

    def predict(*, probabilities=False, **options):
        predictor = Predictor(model, preset="fast", **options)
        return predict_cases(predictor, tmp_path / "in", tmp_path / "out", probabilities=probabilities)

    return predict


def test_corrected_mask_stays_and_its_volumes_follow(predict, tmp_path):
    predict()
    mask = tmp_path / "out" / f"{OLD}.nii.gz"
    corrected = np.zeros((20, 22, 18), np.uint8)
    corrected[:10, :10, :10] = 3
    nib.save(nib.Nifti1Image(corrected, nib.load(mask).affine), mask)
    content = mask.read_bytes()
    for _ in range(2):
        assert predict().kept == [NEW, OLD]
        assert f"{OLD},27,27,27" in (tmp_path / "out" / "volumes.csv").read_text()
        assert np.array_equal(voxels(tmp_path / "out" / "brats2021" / mask.name), corrected // 3 * 4)
    with pytest.raises(UserError, match=f"edited, such as .*{OLD}"):
        predict(min_et_mm3=5)
    assert "was edited" in predict(probabilities=True).failed[OLD]
    shutil.rmtree(tmp_path / "in" / OLD)
    write_phantom(tmp_path / "in", 0, "brats2021", (20, 22, 19))
    assert "was edited" in predict().failed[OLD]
    assert mask.read_bytes() == content


def test_users_files_are_never_moved_or_replaced(predict, tmp_path):
    predict()
    out = tmp_path / "out"
    files = [out / name for name in ("scan_t1.nii.gz", "previews/figure.png", "BraTS2021_90002.nii.gz")]
    for path in files:
        path.write_text("user")
    write_phantom(tmp_path / "in", 2, "brats2021", (20, 22, 18))
    outcome = predict(min_et_mm3=5)
    assert outcome.predicted == [NEW, OLD]
    assert "not written by this command" in outcome.failed["BraTS2021_90002"]

    table = (out / "volumes.csv").read_text()
    files.append(out / "volumes.csv")
    files[-1].write_text("user")
    predict(min_et_mm3=5)
    assert (out / "volumes.new.csv").read_text() == table
    with pytest.raises(UserError, match=r"edited, such as .*volumes\.csv"):
        predict()
    assert [path.read_text() for path in files] == ["user"] * 4


def test_full_disk_stops_the_run(predict, tmp_path, monkeypatch):
    for seed in range(2, 6):
        write_phantom(tmp_path / "in", seed, shape=(20, 22, 18))
    attempts = []

    def fail(self, path, voxels):
        attempts.append(path)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Volume, "save", fail)
    with pytest.raises(UserError, match="No space left on device"):
        predict()
    assert len(attempts) <= 2


def test_out_of_memory_names_its_cause(predict, monkeypatch):
    monkeypatch.setattr(Predictor, "prepare", lambda self, case: np.empty(2**60, np.uint8))
    assert predict().failed[OLD].startswith("there is not enough memory")


def test_masks_have_the_stored_values_and_copies_have_the_editions(predict, tmp_path):
    out = tmp_path / "out"
    assert predict().edition_directories == [out / "brats2021"]
    mask = voxels(out / f"{OLD}.nii.gz")
    assert mask.max() == voxels(out / f"{NEW}.nii.gz").max() == 3
    assert [path.name for path in (out / "brats2021").glob("*.nii.gz")] == [f"{OLD}.nii.gz"]
    assert np.array_equal(voxels(out / "brats2021" / f"{OLD}.nii.gz"), np.where(mask == 3, 4, mask))
    assert (out / "brats2021" / ".receipts").is_dir()
    assert scheme_of_dataset(load(out / "brats2021" / "dataset.json")).name == "brats2021"

    reader, core = (
        PlansManager(load(out / "plans.json")).image_reader_writer_class(),
        {"labels_or_regions": (1, 3)},
    )
    processed = str(tmp_path / "processed.nii.gz")
    step = remove_all_but_largest_component_from_segmentation
    load_postprocess_save(str(out / f"{OLD}.nii.gz"), processed, reader, [step], [core])
    assert np.array_equal(voxels(processed), step(mask, **core))


@pytest.mark.parametrize(
    ("stored", "case", "expected"),
    [
        ("msd", NEW, "brats2023"),
        ("msd", "Brats18_CBICA_AME_1", "brats2021"),
        ("brats2023", "BRATS_001", "msd"),
        ("brats2023", "BraTS-GLI-02000-100", None),
        ("brats2023", "BraTS-PED-00001-000", None),
        ("brats2023", "patient", None),
    ],
)
def test_edition_follows_the_case_name(stored, case, expected):
    edition = Labels.of_dataset(SCHEMES[stored].describe(label_based=False)).find_edition(case)
    assert (edition and edition.scheme.name) == expected


@pytest.mark.parametrize(
    ("reader", "dataset", "scheme"),
    [("NibabelIOWithReorient", None, "brats2021"), ("SimpleITKIO", CLASSES, "brats2023")],
)
def test_stock_ensemble_reproduces_the_mask(prepared, tmp_path, reader, dataset, scheme):
    model = stock_model(prepared, tmp_path / "model", dataset=dataset, plans={"image_reader_writer": reader})
    out, predictor = tmp_path / "out", Predictor(model, preset="fast", scheme=scheme)
    predict_cases(predictor, write_case(tmp_path / "in", "oblique"), out, probabilities=True)
    plans = PlansManager(load(out / "plans.json"))
    tools = plans.image_reader_writer_class(), plans.get_label_manager(load(out / "dataset.json"))
    merge_files([str(out / "x.npz")] * 2, str(tmp_path / "merged"), ".nii.gz", *tools)
    assert len(np.unique(voxels(out / "x.nii.gz"))) > 2
    assert np.array_equal(voxels(tmp_path / "merged.nii.gz"), voxels(out / "x.nii.gz"))
