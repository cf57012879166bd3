"""Naming, geometry and label schemes, below the commands."""

import itertools
import unicodedata
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from nnunet_ext.brats.cases import Case, group_files, open_cases
from nnunet_ext.brats.editions import infer_schemes, patient_of
from nnunet_ext.brats.scans import read_scans
from nnunet_ext.brats.schemes import SCHEMES, scheme_of_dataset
from nnunet_ext.brats.volumes import read_volume
from nnunet_ext.errors import UserError
from nnunet_ext.files import write_json

SPELLINGS = {
    "T1": ["t1", "t1n", "t1w", "t1_pre", "t1-weighted"],
    "T1ce": ["t1ce", "t1c", "t1_gd", "t1 ce", "t1+c", "t1w_post", "ct1", "ce-gadolinium_t1w"],
    "T2": ["t2", "t2w"],
    "FLAIR": ["flair", "t2f", "t2_flair", "t2-flair", "fla"],
    "mask": ["seg", "segm", "tumor_segmentation", "tumorMask", "label", "dseg", "ground_truth"],
}
DIAGONAL = np.array([[1.0, -1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])  # no axis is the nearest
turns = st.builds(
    lambda order, flips: np.column_stack([order, flips]),
    st.permutations(range(3)),
    st.lists(st.sampled_from([1, -1]), min_size=3, max_size=3),
)
affines = st.builds(
    lambda angles, spacing, origin: nib.affines.from_matvec(
        Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * spacing, origin
    ),
    *(st.lists(st.floats(*span), min_size=3, max_size=3) for span in ((-180, 180), (0.4, 6), (-300, 300))),
)


@given(
    names=st.sets(
        st.from_regex(r"[a-zéü][a-zéü0-9 ._-]{0,12}[0-9]{3}", fullmatch=True), min_size=1, max_size=4
    ),
    data=st.data(),
)
def test_every_file_finds_its_case_and_role(names, data):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    wanted = {name: {} for name in names}
    for name, (role, spellings) in itertools.product(sorted(names), SPELLINGS.items()):
        file = pick(*(name + gap for gap in "_-. /")) + pick(*spellings) + pick(".nii", ".nii.gz")
        styled = unicodedata.normalize(pick("NFC", "NFD"), pick(str.lower, str.upper, str.title)(file))
        wanted[name][role] = [Path("/", pick("", "HGG", "a b/c"), styled)]
    files = data.draw(st.permutations([path for roles in wanted.values() for (path,) in roles.values()]))
    cases, strays = group_files(files, None)
    assert {case.name.lower(): case.files for case in cases} == wanted
    assert not strays


@given(
    affine=affines,
    turn=turns,
    jitter=st.floats(-1e-3, 1e-3),
    shift=st.floats(0.5, 20),
    axis=st.integers(0, 2),
)
@example(affine=DIAGONAL, turn=np.array([[1, 1], [0, -1], [2, 1]]), jitter=0, shift=1, axis=0)
def test_any_orientation_returns_to_the_grid_and_any_shift_is_refused(affine, turn, jitter, shift, axis):
    first, second = np.random.default_rng(0).random((2, 5, 5, 7), np.float32)
    with TemporaryDirectory() as folder:
        case = Case("case", {role: [Path(folder, f"{role}.nii")] for role in "ab"})

        def read(move):
            moved = affine @ nib.affines.from_matvec(np.eye(3), move * np.eye(3)[axis])
            nib.save(nib.Nifti1Image(first, affine), case.file("a"))
            nib.save(nib.Nifti1Image(second, moved).as_reoriented(turn), case.file("b"))
            return read_scans(case, "ab")

        assert np.array_equal(read(jitter)["b"].voxels, second)
        with pytest.raises(UserError, match="mm apart"):
            read(shift)


@given(
    affine=affines,
    codes=st.sampled_from([(1, 0), (0, 2), (1, 4), (0, 0)]),
    shape=st.sampled_from([(3, 4, 5), (3, 4, 5, 2)]),
    dtype=st.sampled_from([np.uint8, np.float32]),
)
def test_a_saved_volume_has_the_geometry_of_its_source_and_no_scaling(affine, codes, shape, dtype):
    image = nib.Nifti1Image(np.random.default_rng(0).random((3, 4, 5)), affine, dtype=np.int16)
    image.set_qform(affine, codes[0])
    image.set_sform(affine, codes[1])
    image.header.set_xyzt_units("mm", "sec")
    voxels = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
    with TemporaryDirectory() as folder:
        nib.save(image, Path(folder, "scan.nii"))
        read_volume(Path(folder, "scan.nii")).save(Path(folder, "mask.nii.gz"), voxels)
        source, saved = (nib.load(Path(folder, name)) for name in ("scan.nii", "mask.nii.gz"))
        np.testing.assert_array_equal(np.asanyarray(saved.dataobj), voxels, strict=True)
    assert source.dataobj.slope != 1
    for key in source.header:
        if key.startswith(("q", "sform", "srow", "xyzt", "pixdim")):
            assert np.array_equal(saved.header[key], source.header[key])


def test_a_case_is_named_after_its_folder_however_that_is_given(tmp_path):
    (case,), _ = group_files([tmp_path / "patient" / "notes" / ".." / "t1.nii"], None)
    assert case.name == "patient"


def test_channel_numbers_follow_the_description_then_the_caller(tmp_path):
    images = tmp_path / "imagesTs"
    images.mkdir()
    scans = np.random.default_rng(0).random((3, 4, 5, 2))
    nib.save(nib.Nifti1Image(scans, np.eye(4)), images / "stack_0001.nii.gz")
    for number in range(2):
        nib.save(nib.Nifti1Image(scans[..., number], np.eye(4)), images / f"files_{number:04d}.nii.gz")

    def assert_ct_is_channel(number, channels):
        with open_cases([images], channels) as (cases, strays):
            assert ([case.name for case in cases], strays) == (["files", "stack_0001"], [])
            for case in cases:
                assert np.array_equal(read_scans(case, ["CT", "T1ce"])["CT"].voxels, scans[..., number])

    with pytest.raises(UserError, match="which sequence"):
        assert_ct_is_channel(0, None)
    assert_ct_is_channel(0, ["CT", "T1ce"])
    with pytest.raises(UserError, match="a channel too many"):
        assert_ct_is_channel(0, ["CT"])
    write_json(tmp_path / "dataset.json", {"channel_names": {"1": "CT", "0": "t1gd"}})
    assert_ct_is_channel(1, ["CT", "T1ce"])


@pytest.mark.parametrize(
    ("first", "second", "related"),
    [
        ("BraTS-GLI-00008-000", "BraTS-GLI-00008-001", True),
        ("BraTS-GLI-00008-000", "BraTS-MET-00008-000", False),
        ("Clinic-00008-000", "Clinic-00008-001", True),
        ("case-000", "case-001", False),
        ("UPENN-GBM-00045_11", "UPENN-GBM-00045_21", True),
        ("UCSF-PDGM-0433", "UCSF-PDGM-0433_FU007d", True),
        ("100001_time1", "100001_time2", True),
        ("sub-01_ses-pre", "sub-01_ses-post", True),
    ],
)
def test_visits_are_told_from_patients(first, second, related):
    assert (patient_of(first) == patient_of(second)) == related


@pytest.mark.parametrize(
    ("values", "scheme"),
    [
        ({"Brats18_2013_2_1": {1, 2}, "Brats18_CBICA_A_1": {2, 4}}, "brats2021"),
        ({"BraTS-SSA-00002-000": {1, 2, 3}}, "brats2023"),
        ({"BraTS-GLI-00005-100": {1, 2, 3}}, "brats2024"),
        ({"BraTS-PED-00001-000": {1, 2, 4}}, "brats2024-ped"),
        ({f"BraTS-PED-{n:05d}-000": {1, 2, 3} for n in range(30)}, "brats2023"),
        ({"BraTS-PED-00001-000": {1, 2, 3}}, None),
        ({"BraTS2021_00001": {1, 2}}, None),
        ({"BraTS2021_00001": {1, 2, 3}}, None),
        ({"BraTS-GLI-00005-000": {1, 2, 3, 4}}, None),
        ({"patient7": {1, 2, 4}}, None),
    ],
)
def test_a_scheme_needs_names_and_values_to_agree(values, scheme):
    schemes, unsettled = infer_schemes(values)
    assert {s.name for s in schemes.values()} == ({scheme} if scheme else set())
    assert bool(unsettled) == (scheme is None)


@pytest.mark.parametrize(("name", "label_based"), list(itertools.product(SCHEMES, (True, False))))
def test_a_dataset_json_says_what_its_values_mean(name, label_based):
    scheme = SCHEMES[name]
    description = scheme.describe(label_based=label_based or not scheme.fits_regions)
    assert scheme_of_dataset(description).tissues == scheme.tissues


def test_non_enhancing_is_never_taken_for_et():
    labels = {"background": 0, "edema": 1, "non-enhancing tumor": 2}
    assert scheme_of_dataset({"labels": labels | {"enhancing tumour": 3}}).tissues == SCHEMES["msd"].tissues
    with pytest.raises(UserError, match="enhancing"):
        scheme_of_dataset({"labels": labels})
