"""An output directory that release 0.1.0 of `predict` wrote. The archive is never regenerated."""

import tarfile
from pathlib import Path

import pytest

from nnunet_ext.files import digest_of
from nnunet_ext.inference import folder
from nnunet_ext.inference.batch import predict_cases
from nnunet_ext.inference.predictor import Predictor

from helpers import load

FIRST, SECOND = "BraTS-GLI-90000-000", "BraTS-GLI-90001-000"


@pytest.fixture
def predictor(tmp_path, monkeypatch):
    for name in ("format1.tar.xz", "format1_predictions.tar.xz"):
        with tarfile.open(Path(__file__).with_name("data") / name) as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.setattr(folder, "version", lambda package: "0.1.0")  # another version predicts again
    model = tmp_path / "HybridSwinTrainer__HybridSwinPlans__3d_small"
    return Predictor(model, checkpoint="checkpoint_latest.pth", device="cpu")


def test_format1_output_directory_resumes(predictor, tmp_path):
    output_directory = tmp_path / "masks"
    mask_digest = digest_of(output_directory / f"{FIRST}.nii.gz")
    expected_volumes = (output_directory / "volumes.csv").read_text().splitlines()
    (output_directory / f"{SECOND}.nii.gz").unlink()

    outcome = predict_cases(predictor, tmp_path / "cases", output_directory)

    assert (outcome.kept, outcome.predicted, outcome.failed) == ([FIRST], [SECOND], {})
    assert digest_of(output_directory / f"{FIRST}.nii.gz") == mask_digest
    assert (output_directory / "volumes.csv").read_text().splitlines()[:2] == expected_volumes[:2]
    assert not list(output_directory.glob("*.new.*"))
    assert list(load(output_directory / "record.json")["cases"]) == [FIRST, SECOND]


def test_format1_output_directory_keeps_edits_and_gains_stock_probabilities(predictor, tmp_path):
    output_directory = tmp_path / "masks"
    (output_directory / "volumes.csv").write_text("edited")
    outcome = predict_cases(predictor, tmp_path / "cases", output_directory, probabilities=True)
    assert outcome.kept == [FIRST, SECOND]
    assert (output_directory / "volumes.csv").read_text() == "edited"
    assert len(list(output_directory.glob("*.npz"))) == 2
