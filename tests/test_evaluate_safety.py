"""`evaluate` and `compare` score only held-out predictions against true references, and lose no file."""

import os
import subprocess

import numpy as np
import pytest
from case_files import ROLES, make_volumes, save_volume, write_case

from nnunet_ext.errors import UserError
from nnunet_ext.evaluation import folders
from nnunet_ext.evaluation.comparison import compare
from nnunet_ext.evaluation.folders import evaluate
from nnunet_ext.evaluation.report import page
from nnunet_ext.evaluation.report.directory import MANIFEST
from nnunet_ext.evaluation.tables import read_scores, write_scores

from helpers import cli
from test_compare import write_table

MASK = make_volumes(0)[-1]
PREDICTION = np.roll(MASK, 2, 0)
OPTIONS = {"scheme": "brats2023", "only_predicted": True}


def get_dice(reference, prediction):
    (case,) = evaluate(reference, prediction, **OPTIONS).cases
    return case.regions["WT"].dice


EXPECTED_DICE = 2 * np.count_nonzero(MASK * PREDICTION) / (2 * np.count_nonzero(MASK))


@pytest.mark.parametrize("name", ["masks/A", "out/A", "out/A_seg"])
def test_predictions_below_the_scans_are_not_references(tmp_path, name):
    write_case(tmp_path, "A_", 0, ROLES[:4])
    directory = save_volume(tmp_path / f"{name}.nii.gz", PREDICTION).parent
    with pytest.raises(UserError, match="no reference mask"):
        get_dice(tmp_path, directory)
    save_volume(tmp_path / "A_seg.nii.gz", MASK)
    assert get_dice(tmp_path, directory) == pytest.approx(EXPECTED_DICE)


def test_an_output_directory_is_never_the_reference(tmp_path):
    output, other = (save_volume(tmp_path / name / "A.nii.gz", MASK).parent for name in ("out", "other"))
    (output / ".receipts").mkdir()
    for reference in (output, output / "A.nii.gz"):
        with pytest.raises(UserError, match="is a model's prediction"):
            get_dice(reference, other)


def test_a_link_to_the_reference_is_no_prediction(tmp_path):
    reference = save_volume(tmp_path / "reference" / "A.nii.gz", MASK)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "A.nii.gz").symlink_to(reference)
    with pytest.raises(UserError, match="the same file"):
        get_dice(reference.parent, tmp_path / "out")


@pytest.mark.parametrize("has_scans", [False, True])
@pytest.mark.parametrize("name", ["A_pred", "pred_A", "A_model2", "A", "A/prediction"])
def test_a_reference_copy_beside_the_prediction_is_not_scored(tmp_path, name, has_scans):
    reference = save_volume(tmp_path / "reference" / "A.nii.gz", MASK)
    write_case(tmp_path / "out", "A_", 0, ROLES[: 4 * has_scans])
    save_volume(tmp_path / "out" / f"{name}.nii.gz", PREDICTION)
    reference_copy = save_volume(tmp_path / "out" / "A_seg.nii.gz", MASK)
    with pytest.raises(UserError, match=r"both .* could be its mask"):
        get_dice(reference.parent, tmp_path / "out")
    if name != "A_model2":
        reference_copy.unlink()
        assert get_dice(reference.parent, tmp_path / "out") == pytest.approx(EXPECTED_DICE)


def test_fold_all_is_not_held_out(tmp_path):
    reference = save_volume(tmp_path / "A.nii.gz", MASK)
    held_out, trained_on = (
        save_volume(tmp_path / f"fold_{fold}/validation/A.nii.gz", PREDICTION) for fold in (0, "all")
    )
    with pytest.raises(UserError, match="training cases"):
        get_dice(reference, trained_on.parent)
    write_scores(evaluate(reference, held_out.parent, **OPTIONS), table := tmp_path / "scores.csv")
    assert compare({"model": table}).mean_dice
    table.write_text(table.read_text().replace("fold_0", "fold_all"))
    with pytest.raises(UserError, match="training cases"):
        compare({"model": table})


@pytest.mark.parametrize(
    ("name", "cause"), [("notes.csv/scores.csv", "cannot write"), ("notes.csv", "not a score table")]
)
def test_the_output_path_is_checked_before_scoring(tmp_path, monkeypatch, capsys, name, cause):
    (tmp_path / "notes.csv").write_text("case,age\nA,61\n")
    monkeypatch.setattr(folders, "evaluate", lambda *args, **options: pytest.fail("scored first"))
    assert cli("evaluate", tmp_path, tmp_path, "-o", tmp_path / name) == 1
    assert cause in capsys.readouterr().err


def test_a_closed_pipe_is_no_error_message(tmp_path):
    mask, (read_end, write_end) = save_volume(tmp_path / "A.nii.gz", MASK), os.pipe()
    os.close(read_end)
    command = ["nnunet-ext", "evaluate", mask, mask, "--scheme", "brats2023", "-o", tmp_path / "scores.csv"]
    process = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, text=True)
    os.close(write_end)
    assert (process.returncode, process.stderr) == (141, "")
    assert read_scores(tmp_path / "scores.csv").cases == {"A"}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_refused_not_guessed(tmp_path, encoding):
    table = write_table(tmp_path / "scores.csv", 1, cases=["Muñoz"])
    table.write_bytes(table.read_text(encoding="utf-8").encode(encoding))
    with pytest.raises(UserError, match=r"scores\.csv is not UTF-8"):
        read_scores(table)


def test_case_numbers_match_without_their_leading_zeros(tmp_path):
    saved = write_table(tmp_path / "saved.csv", 1, cases=["1", "20"])
    comparison = compare(
        {"saved": saved, "clean": write_table(tmp_path / "clean.csv", 1, cases=["001", "020"])}
    )
    assert comparison.first.cases == {"001", "020"}
    assert comparison.headline[0].mean.value == 0


@pytest.fixture
def write_report(tmp_path, monkeypatch):
    """Runs `compare` on some models into `tmp_path/report`, with a line of text for each figure."""
    monkeypatch.setattr(page, "_render", lambda figure, kind: b"figure")
    return lambda models: cli(
        "compare",
        *(f"{name}={write_table(tmp_path / f'{name}.csv', ord(name))}" for name in models),
        "-o",
        tmp_path / "report",
    )


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_second_report_replaces_only_the_first(tmp_path, write_report, capsys):
    report = tmp_path / "report"
    assert write_report("ab") == 0
    (report / "figures" / "mine.svg").write_text("mine")
    assert write_report("a") == 0
    assert {path.stem for path in report.glob("figures/*")} == {"dice_boxes", "hd95_boxes", "mine"}
    for name, cause in (
        ("figures/dice_differences.svg", "not part of a report"),
        ("tables.tex", "was edited"),
    ):
        (report / name).write_text("mine")
        before = read_files(report)
        assert write_report("ab") == 1
        assert f"{report / name} " in (message := capsys.readouterr().err) and cause in message
        assert read_files(report) == before
        (report / name).unlink()


def test_a_report_without_a_manifest_is_archived(tmp_path, write_report):
    assert write_report("ab") == 0
    (tmp_path / "report" / MANIFEST).unlink()
    before = read_files(tmp_path / "report")
    assert write_report("a") == 0
    assert read_files(next(tmp_path.glob("report/earlier_runs/*"))) == before
