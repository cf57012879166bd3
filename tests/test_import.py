"""Every form of a download that `import` and `evaluate` accept or refuse, through the commands."""

import csv
import gzip
import io
import shutil
import signal
import struct
import subprocess
import sys
import tarfile
import tempfile
import unicodedata
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from nnunetv2.experiment_planning.verify_dataset_integrity import check_cases, verify_labels
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient

from nnunet_ext.brats import archives, importing
from nnunet_ext.brats.phantoms import phantom, write_phantom
from nnunet_ext.brats.schemes import SCHEMES
from nnunet_ext.files import write_json

from helpers import cli, load, voxels

SHAPE = (20, 22, 18)
OLD, NEW = "BraTS2021_90000", "BraTS-GLI-90001-000"
SCANS = ("t1n", "t1c", "t2w", "t2f")


@pytest.fixture
def download(empty_workspace, monkeypatch):
    (empty_workspace / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(empty_workspace / "tmp"))
    root = empty_workspace / "téléchargé 2024"
    write_phantom(root / "a" / "b", 0, "brats2021", SHAPE)
    write_phantom(root, 1, "brats2023", SHAPE)
    return root


@pytest.fixture
def dataset(empty_workspace):
    return empty_workspace / "nnUNet_raw" / "Dataset007_BraTS"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def file_of(root, ending):
    return root / NEW / f"{NEW}-{ending}.nii.gz"


def move(path, to):
    to.parent.mkdir(parents=True, exist_ok=True)
    return path.rename(to)


# A form is a function that changes the download. It returns the source to give, if that is another.


def on(endings, change):
    def form(root):
        for ending in endings.split():
            change(file_of(root, ending))

    return form


def rewritten(change, name=None):
    def rewrite(path):
        image = nib.load(path)
        changed = change(nib.Nifti1Image(np.asanyarray(image.dataobj), image.affine))
        path.unlink()
        nib.save(changed, path.with_name(name or path.name))

    return rewrite


def with_voxels(change, name=None):
    return rewritten(lambda image: nib.Nifti1Image(change(image.get_fdata()), image.affine), name)


def with_affine(row, column, step):
    change = np.zeros((4, 4))
    change[row, column] = step
    return rewritten(lambda image: nib.Nifti1Image(image.dataobj, image.affine + change))


def with_header(**fields):
    def edit(path):
        content = gzip.decompress(path.read_bytes())
        header = nib.Nifti1Header(content[:348])
        for key, value in fields.items():
            header[key] = value
        path.write_bytes(gzip.compress(header.binaryblock + content[348:]))

    return edit


def renamed(name):
    return lambda path: move(path, path.parent / name)


def copied(name):
    return lambda path: shutil.copy(path, path.with_name(name))


def laid_out(pattern, spellings=(*SCANS, "seg")):
    def form(root):
        for ending, spelling in zip((*SCANS, "seg"), spellings, strict=True):
            move(file_of(root, ending), root / pattern.format(case=NEW, role=spelling))

    return form


def packed(kind, folder=".", *, keep=False):
    def form(root):
        place = (root / folder).resolve()
        archive = shutil.make_archive(place, kind, place.parent, place.name)
        if not keep:
            shutil.rmtree(place)
        return Path(archive) if folder == "." else None

    return form


def all_of(*forms):
    return lambda root: [form(root) for form in forms][-1]


def as_windows_zips(root):
    with zipfile.ZipFile(root / "CASE.ZIP", "w") as archive:
        for path in (root / NEW).iterdir():
            archive.writestr(f"{NEW}\\{path.name.split('-')[-1]}", path.read_bytes())
            archive.writestr(f"__MACOSX/{NEW}/._{path.name}", b"\0\5\26\7")
    shutil.rmtree(root / NEW)


def with_links_in_a_tar(root):
    move(file_of(root, "t2w"), root / NEW / "blob")
    file_of(root, "t2w").symlink_to("blob")
    return packed("gztar")(root)


def with_system_files(root):
    for name in (f"._{NEW}-t1c.nii.gz", ".DS_Store", "Thumbs.db", f"{NEW}-t1c.nii.gz:Zone.Identifier"):
        (root / NEW / name).write_bytes(b"\0\5\26\7")
    shutil.copy(file_of(root, "t1n"), root / NEW / f"{NEW}-t1n - Copy.nii.gz")


def as_dataset(*, stacked, labels):
    """In nnU-Net's or the Decathlon's layout, with the Decathlon's channel order and values."""

    def form(root):
        images = [nib.load(file_of(root, ending)) for ending in ("t2f", "t1n", "t1c", "t2w")]
        files = {f"imagesTr/{NEW}_{n:04d}": image.get_fdata() for n, image in enumerate(images)}
        if stacked:
            files = {f"imagesTr/{NEW}": np.stack(list(files.values()), -1)}
        files[f"labelsTr/{NEW}"] = SCHEMES["brats2023"].translate(
            voxels(file_of(root, "seg")), SCHEMES["msd"]
        )
        for name, content in files.items():
            (root / "task" / name).parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(content, images[0].affine), root / "task" / f"{name}.nii.gz")
        channels = dict(enumerate(["FLAIR", "T1w", "t1gd", "T2w"]))
        description = {"modality" if stacked else "channel_names": channels, "labels": labels}
        write_json(root / "task" / "dataset.json", description)
        shutil.rmtree(root / NEW)

    return form


def with_upenn_masks(*, corrected):
    def form(root):
        laid_out("images_structural/{case}/{case}_{role}.nii.gz", ["T1", "T1GD", "T2", "FLAIR", "segm"])(root)
        mask = next(root.rglob("*_segm.nii.gz"))
        automatic = move(mask, root / "automated_segm" / f"{NEW}_automated_approx_segm.nii.gz")
        if corrected:
            move(Path(shutil.copy(automatic, mask)), root / "images_segm" / mask.name)
            with_voxels(np.flip)(automatic)

    return form


def into_mirror_folder(path):
    (folder := path.with_suffix("")).mkdir()
    rewritten(lambda image: image, "00000057_brain_flair.nii")(move(path, folder / path.name))


DECATHLON = as_dataset(
    stacked=True, labels=dict(enumerate(["background", "edema", "non-enhancing tumor", "enhancing tumour"]))
)
NNUNET = as_dataset(stacked=False, labels=SCHEMES["msd"].describe(label_based=False)["labels"])
TURNED = rewritten(lambda image: image.as_reoriented([[2, -1], [0, 1], [1, -1]]))
HARMLESS = {
    "clean": lambda root: None,
    "uncompressed": on("t1c", rewritten(lambda image: image, f"{NEW}-t1c.nii")),
    "unpacked beside": on("t1c", lambda p: p.with_suffix("").write_bytes(gzip.decompress(p.read_bytes()))),
    "unpacked under its old name": on("t1c", lambda p: p.write_bytes(gzip.decompress(p.read_bytes()))),
    "packed without .gz": on("t1c", renamed(f"{NEW}-t1c.nii")),
    "upper case": on("t2f", renamed(f"{NEW}_FLAIR.NII.GZ")),
    "bare names": laid_out("{case}/{role}.nii.gz"),
    "flat": laid_out("{case} {role}.nii.gz", ["T1w", "T1 Gd", "T2", "T2_FLAIR", "label"]),
    "a folder for each sequence": laid_out("{role}/{case}.nii.gz", [*SCANS, "masks"]),
    "bare names, deeper": laid_out("{case}/NIfTI/{role}/{role}.nii.gz"),
    "a folder named .nii": laid_out("{case}.nii/{case}_{role}.nii.gz"),
    "mirror folders": on("t1c seg", into_mirror_folder),
    "system files": with_system_files,
    "MONAI's list of cases": lambda root: write_json(root / NEW / "dataset.json", {"training": []}),
    "odd mask name": on("seg", renamed("W39_1998.09.19_Segm.nii.gz")),
    "mask named by an editor": on("seg", renamed("Untitled.nii.gz")),
    "mask downloaded twice": on("seg", renamed(f"{NEW}-seg (1).nii.gz")),
    "further mask": on("t1n", copied(f"{NEW}_brain_segmentation.nii.gz")),
    "difference image": on("t2w", copied(f"{NEW}_t1ce-t1.nii.gz")),
    "UPENN, corrected": with_upenn_masks(corrected=True),
    "UPENN, automatic": with_upenn_masks(corrected=False),
    "float mask": on("seg", with_voxels(lambda v: v)),
    "scaled mask": on("seg", rewritten(lambda i: nib.Nifti1Image(i.get_fdata(), i.affine, dtype=np.int16))),
    "trailing axis": on("t1n seg", with_voxels(lambda v: v[..., None])),
    "turned": on("t2w seg", TURNED),
    "T1 turned": on("t1n", TURNED),
    "header jitter": on("t2w", with_affine(0, 3, 1e-3)),
    "skewed cosines": on("t1n", with_affine(0, 1, 2e-3)),
    "pixdim off in the last bit": on("t2w", with_header(pixdim=[1, 3.0000003, 3, 3, 1, 1, 1, 1])),
    "qform alone": on("seg", with_header(sform_code=0, qform_code=1)),
    "NIfTI-2": on("t1n", rewritten(lambda image: nib.Nifti2Image(image.dataobj, image.affine))),
    "big-endian": on(
        "t2f", rewritten(lambda i: nib.Nifti1Image(i.dataobj, i.affine, i.header.as_byteswapped()))
    ),
    **{kind: packed(kind) for kind in ("zip", "tar", "gztar", "bztar", "xztar")},
    "archive in the folder": packed("tar", NEW),
    "archive beside its content": packed("zip", NEW, keep=True),
    "tar in a zip": all_of(packed("tar", NEW), packed("zip")),
    "zip from Windows": as_windows_zips,
    "tar with links": with_links_in_a_tar,
    "Decathlon": DECATHLON,
    "Decathlon's tar": all_of(DECATHLON, packed("tar")),
    "nnU-Net's naming": NNUNET,
}


def cut(size):
    return lambda path: path.write_bytes(path.read_bytes()[:size])


def archived(kind, change):
    def form(root):
        packed(kind, NEW)(root)
        change(next(root.glob(f"{NEW}.*")))

    return form


def cut_between_members(path):
    with tarfile.open(path) as archive:
        offset = archive.getmembers()[-1].offset
    cut(offset)(path)


def locked(path):
    content = bytearray(path.read_bytes())
    content[content.rindex(b"PK\1\2") + 8] |= 1
    path.write_bytes(content)


def in_stack(change):
    return all_of(DECATHLON, lambda root: change(next(root.glob("task/imagesTr/*"))))


HARMFUL = [
    ("no T1ce file", on("t1c", Path.unlink)),
    ("no T1 file", on(" ".join(SCANS), Path.unlink)),
    ("no T2 file", all_of(NNUNET, lambda root: next(root.rglob("*_0003.nii.gz")).unlink())),
    ("empty or cut short", on("t2w", cut(-900))),
    ("empty or cut short", on("seg", cut(0))),
    ("empty or cut short", in_stack(cut(0))),
    ("before its last voxel", on("t2w", lambda p: p.write_bytes(gzip.decompress(p.read_bytes())[:-2]))),
    ("no NIfTI header", on("t1n", lambda p: p.write_text("version https://git-lfs.github.com/spec/v1"))),
    ("CRC check", on("t2w", lambda p: p.write_bytes(p.read_bytes()[:-8] + bytes(8)))),
    ("every voxel", on("t2f", with_voxels(np.zeros_like))),
    ("every voxel of the T2 in", in_stack(with_voxels(lambda v: v * [1, 1, 1, 0]))),
    (
        "NaN",
        on(
            "t1n",
            with_voxels(
                lambda v: np.where(np.pad([[[1]]], [(n // 2, n // 2 - 1) for n in SHAPE]), np.nan, v)
            ),
        ),
    ),
    ("infinite", on("t1n", with_voxels(lambda v: np.where(v > 0, v, np.inf)))),
    ("same image", on("t1n", copied(f"{NEW}-t1c.nii.gz"))),
    ("same image", all_of(on("t1n", copied(f"{NEW}-t1c.nii.gz")), on("t1c", TURNED))),
    ("could be its T1ce", on("t1c", copied(f"{NEW}_t1gd.nii.gz"))),
    ("could be its T2", on("t1c", copied(f"{NEW}-t2w.nii"))),
    ("could be its mask", all_of(packed("zip", NEW, keep=True), on("seg", with_voxels(np.flip)))),
    ("Resample", on("seg", with_voxels(lambda v: v[1:]))),
    ("mm apart", on("t2w", with_affine(0, 3, 3))),
    ("mm apart", on("seg", with_affine(2, 2, 0.3))),
    ("two voxel sizes", on("t1n t1c t2w t2f seg", with_header(pixdim=[1] * 8))),
    ("no usable voxel size", on("t2w", with_header(srow_x=0))),
    ("whole numbers", on("seg", with_voxels(lambda v: v / 2))),
    ("whole numbers", on("seg", with_voxels(lambda v: np.where(v == 1, np.nan, v)))),
    ("holds the labels [6]", on("seg", with_voxels(lambda v: v * 2))),
    ("not three axes", on("t2w", with_voxels(lambda v: np.stack([v, v], -1)))),
    ("and 4 channels", in_stack(with_voxels(lambda v: v[..., :3]))),
    ("the limit is", on("t2w", with_header(dim=[3, 30000, 30000, 30000, 1, 1, 1, 1]))),
    *(("cannot unpack", archived(kind, cut(5000))) for kind in ("zip", "tar", "gztar", "bztar", "xztar")),
    ("cannot unpack", archived("tar", cut_between_members)),
    ("CRC check", archived("gztar", lambda p: p.write_bytes(p.read_bytes()[:-8] + bytes(8)))),
    ("password", archived("zip", locked)),
]


def assert_holds(dataset, seeds, capsys):
    """As nnU-Net reads the files, and with its integrity checks silent."""
    assert len(list(dataset.glob("*/*"))) == 5 * len(seeds)
    capsys.readouterr()
    for case, seed in seeds.items():
        images = [str(dataset / "imagesTr" / f"{case}_{channel:04d}.nii.gz") for channel in range(4)]
        label = str(dataset / "labelsTr" / f"{case}.nii.gz")
        assert check_cases(images, label, 4, NibabelIOWithReorient)
        assert verify_labels(label, NibabelIOWithReorient, [0, 1, 2, 3])
        scans, properties = NibabelIOWithReorient().read_images(images)
        read = np.concatenate([scans, NibabelIOWithReorient().read_seg(label)[0]]).transpose(0, 3, 2, 1)
        wanted, mask = phantom(seed, SHAPE)
        assert np.array_equal(read[:, ::-1, ::-1] if case == OLD else read, [*wanted, mask])
        assert properties["spacing"] == pytest.approx([3, 3, 3])
    assert capsys.readouterr().out == ""


def scored(reference, prediction, table, *options):
    assert cli("evaluate", reference, prediction, "-o", table, *options) == 0
    with table.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("form", HARMLESS)
def test_other_forms_give_the_same_dataset_and_scores(download, dataset, empty_workspace, capsys, form):
    source = HARMLESS[form](download) or download
    before = contents(empty_workspace)
    assert cli("import", source, "-d", 7) == 0
    assert_holds(dataset, {OLD: 0, NEW: 1}, capsys)
    rows = scored(source, dataset, empty_workspace / "scores.csv")
    assert [(row["case"], row["dice"]) for row in rows] == [(NEW, "1")] * 3 + [(OLD, "1")] * 3
    assert all(row["reference_file"].startswith(source.name) for row in rows)
    written = {*contents(dataset), empty_workspace / "scores.csv"}
    assert {
        path: content for path, content in contents(empty_workspace).items() if path not in written
    } == before


@pytest.mark.parametrize(("cause", "form"), HARMFUL, ids=[cause for cause, _ in HARMFUL])
def test_every_bad_case_is_named_and_only_skipped_on_request(download, dataset, capsys, cause, form):
    def assert_named(message):
        assert "BraTS2021_90002: no FLAIR" in message
        assert any(f" {NEW}" in line and cause in line for line in message.splitlines())
        assert archives.SCRATCH_PREFIX not in message

    form(download)
    next(write_phantom(download, 2, "brats2021", SHAPE).glob("*_flair.nii.gz")).unlink()
    assert cli("import", download, "-d", 7) == 1
    assert_named(capsys.readouterr().err)
    assert list(dataset.parent.iterdir()) == []
    assert cli("import", download, "-d", 7, "--skip-bad") == 0
    assert_named(capsys.readouterr().out)
    assert_holds(dataset, {OLD: 0}, capsys)


def test_pools_two_editions_as_regions(download, dataset):
    assert cli("import", download, "-d", 7) == 0
    description = load(dataset / "dataset.json")
    assert list(description["channel_names"].values()) == ["T1", "T1ce", "T2", "FLAIR"]
    assert list(description["labels"].values()) == [0, [1, 2, 3], [1, 3], [3]]
    assert description["regions_class_order"] == [2, 1, 3]
    assert "source_scheme" not in description["nnunet_ext"]
    assert not (dataset / "splits_final.json").exists()


@pytest.mark.parametrize(
    ("scheme", "name", "values", "stored"),  # values of necrosis, oedema and ET
    [
        ("brats2021", "Brats18_CBICA_AME_1", [1, 2, 4], [1, 2, 3]),
        ("brats2023", "BraTS-MET-00001-000", [1, 2, 3], [1, 2, 3]),
        ("msd", "BRATS_001", [2, 1, 3], [1, 2, 3]),
        ("brats2024", "BraTS-GLI-00001-100", [1, 2, 3], [1, 2, 3]),
        ("brats2024-ped", "BraTS-PED-00001-000", [2, 4, 1], [2, 4, 1]),
    ],
)
def test_each_scheme_is_inferred_and_described(download, dataset, scheme, name, values, stored):
    on("seg", with_voxels(lambda v: np.uint8([0, *values])[v.astype(int)]))(download)
    laid_out(f"one/{name}_{{role}}.nii.gz")(download)
    assert cli("import", download / "one", "-d", 7, "--label-based") == 0
    description = load(dataset / "dataset.json")
    assert description["nnunet_ext"]["source_scheme"] == scheme
    assert [description["labels"][tissue] for tissue in ("necrosis", "oedema", "enhancing tumor")] == stored
    wanted = np.take([0, *stored], phantom(1, SHAPE)[1])
    assert np.array_equal(voxels(dataset / "labelsTr" / f"{name}.nii.gz"), wanted)


@pytest.mark.parametrize(
    ("cause", "form", "options"),
    [
        ("Give --scheme", on("seg", with_voxels(lambda v: np.minimum(v, 2))), ["--skip-bad"]),
        ("Give --scheme", on("seg", with_voxels(lambda v: v + (v == 3))), ["--skip-bad"]),
        ("holds the labels [4]", HARMLESS["clean"], ["--scheme", "brats2023"]),
        ("Give --scheme", as_dataset(stacked=False, labels={"ET": "three"}), []),
        ("contradicts", NNUNET, ["--scheme", "brats2023"]),
        ("separate datasets", laid_out("BraTS-GLI-00001-100-{role}.nii.gz"), []),
        ("which sequence", all_of(DECATHLON, lambda root: (root / "task" / "dataset.json").unlink()), []),
        ("which sequence", all_of(NNUNET, lambda root: (root / "task" / "dataset.json").unlink()), []),
        (
            "pat2: no T1",
            all_of(on("seg", copied("pat2_seg.nii.gz")), laid_out(f"{NEW}/pat1_{{role}}.nii")),
            [],
        ),
    ],
)
def test_what_is_ambiguous_is_not_guessed(download, dataset, capsys, cause, form, options):
    form(download)
    assert cli("import", download, "-d", 7, *options) == 1
    assert cause in capsys.readouterr().err
    assert list(dataset.parent.iterdir()) == []


@pytest.mark.parametrize(
    "instead",
    [
        Path.unlink,
        renamed(f"{NEW}.nii.gz"),
        renamed("prediction.nii.gz"),
        renamed("brain_seg.nii.gz"),
        with_voxels(np.sign, "mask.nii.gz"),
    ],
)
def test_a_case_without_a_tumour_mask_becomes_a_test_case(download, dataset, capsys, instead):
    on("seg", instead)(download)
    assert cli("import", download, "-d", 7) == 0
    assert f"imagesTs: {NEW}" in capsys.readouterr().out
    assert len(list(dataset.glob(f"imagesTs/{NEW}_*"))) == 4
    assert load(dataset / "dataset.json")["numTraining"] == 1


def test_a_source_without_cases_says_what_it_holds(download, capsys):
    (other := download / "cases.7z").write_bytes(b"7z")
    unnamed = move(file_of(download, "t1n"), download / "scan.nii.gz")
    for source, cause in (
        (other, "no NIfTI file"),
        (unnamed, "scan.nii.gz give no"),
        (other / "x", "not exist"),
    ):
        assert cli("import", source, "-d", 7) == 1
        assert cause in capsys.readouterr().err


def test_accents_match_however_they_are_stored(download, dataset, capsys):
    name = "Müller é 1"
    decomposed = unicodedata.normalize("NFD", name)
    laid_out("one/{role}.nii.gz", [*(f"{name}_{scan}" for scan in SCANS), f"{decomposed}_seg"])(download)
    # As macOS zips: UTF-8 names without the flag that says so.
    archive = Path(shutil.make_archive(download / "one", "zip", download / "one"))
    content = bytearray(archive.read_bytes())
    with zipfile.ZipFile(archive) as opened:
        for entry in opened.infolist():
            content[entry.header_offset + 7] = content[content.rindex(entry.filename.encode()) - 37] = 0
    archive.write_bytes(content)
    assert cli("import", archive, "-d", 7, "--scheme", "brats2023") == 0
    assert_holds(dataset, {name: 1}, capsys)
    move(dataset / "labelsTr" / f"{name}.nii.gz", download / "out" / f"{decomposed}.nii.gz")
    rows = scored(download / "one", download / "out", download / "scores.csv", "--scheme", "brats2023")
    assert {(row["case"], row["dice"]) for row in rows} == {(name, "1")}


def test_an_existing_dataset_is_neither_overwritten_nor_read(download, dataset, empty_workspace, capsys):
    assert cli("import", download, "-d", 1) == 0
    before = contents(dataset.parent)
    assert cli("import", download, "-d", 1, "--name", "Other") == 1
    assert "exists already" in capsys.readouterr().err
    assert contents(dataset.parent) == before
    assert cli("import", empty_workspace, "-d", 7) == 0
    assert_holds(dataset, {OLD: 0, NEW: 1}, capsys)


def test_a_cancelled_import_leaves_no_scans_behind(download, dataset, monkeypatch):
    archive = shutil.make_archive(download, "zip", download)
    monkeypatch.setattr(importing, "write_json", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert cli("import", archive, "-d", 7) == 130
    assert list(dataset.parent.iterdir()) == []


@pytest.mark.parametrize("way", ["zip", "tar", "link"])
def test_archive_members_stay_inside(download, empty_workspace, capsys, way):
    outside, archive = empty_workspace / "outside_t1.nii", download / ("a.zip" if way == "zip" else "a.tar")
    member = tarfile.TarInfo("../" * 30 + str(outside))
    if way == "link":
        member.name, member.type, member.linkname = (
            "x_t1.nii.gz",
            tarfile.SYMTYPE,
            str(file_of(download, "t1n")),
        )
    with zipfile.ZipFile(archive, "w") if way == "zip" else tarfile.open(archive, "w") as opened:
        opened.writestr(member.name, b"") if way == "zip" else opened.addfile(member, io.BytesIO())
    before = contents(empty_workspace)
    assert cli("import", archive, "-d", 7) == 1
    assert f"cannot unpack {archive}" in capsys.readouterr().err
    assert cli("evaluate", archive, archive, "-o", empty_workspace / "scores.csv") == 1
    assert f"cannot unpack {archive}" in capsys.readouterr().err
    assert contents(empty_workspace) == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_limits_are_refused_under_a_memory_cap(download, dataset):
    """The files only declare their sizes, so any attempt to read that much would give another error."""
    on("t2w", with_header(dim=[3, 2000, 2000, 2000, 1, 1, 1, 1]))(download)
    member = tarfile.TarInfo("notes.txt")
    member.size = archives.MAX_UNPACKED + 1
    (tar := download.with_name("all.tgz")).write_bytes(gzip.compress(member.tobuf()))
    with zipfile.ZipFile(zipped := download.with_name("one.zip"), "w") as archive:
        archive.writestr("x_t1.nii", b"")
    content = bytearray(zipped.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 24, 4 * 10**9)
    zipped.write_bytes(content)

    code = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)); "
        "from nnunet_ext.cli.main import main; "
        "print([main(['import', source, '-d', '7']) for source in sys.argv[1:]])"
    )
    done = subprocess.run([sys.executable, "-c", code, download, tar, zipped], capture_output=True, text=True)
    assert done.stdout == "[1, 1, 1]\n"
    for limit in ("the limit is 268,435,456", "the limit is 500.0 GB", "the limit for one file is 2.2 GB"):
        assert limit in done.stderr
    assert list(dataset.parent.iterdir()) == []


def test_archives_too_deep_or_too_large_for_the_disk_are_refused(download, monkeypatch, capsys):
    archive = packed("zip")(download)
    with monkeypatch.context() as patch:
        patch.setattr(
            shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=9)
        )
        assert cli("import", archive, "-d", 7) == 1
    assert "has 0.0 GB free" in capsys.readouterr().err
    for depth in range(archives.MAX_DEPTH):
        archive = Path(
            shutil.make_archive(archive.with_name(str(depth)), "tar", archive.parent, archive.name)
        )
    assert cli("import", archive, "-d", 7) == 1
    assert "no deeper" in capsys.readouterr().err


@pytest.mark.parametrize(("tree", "cases"), [("brats-2mm", 50), ("brats-1mm", 2), ("decathlon", 1)])
def test_real_downloads_need_no_option(real_data, dataset, tree, cases):
    assert cli("import", real_data / tree, "-d", 7) == 0
    assert len(list(dataset.glob("labelsTr/*"))) == cases
