"""`check_scan_content` on phantoms and on real cases."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from content_checks import corrupt_scans, is_refused
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.brats.cases import find_cases
from nnunet_ext.brats.content_checks import check_scan_content
from nnunet_ext.brats.phantoms import phantom
from nnunet_ext.brats.scans import read_scans
from nnunet_ext.brats.sequences import SEQUENCES
from nnunet_ext.brats.volumes import Volume
from nnunet_ext.errors import UserError

SHAPE = (48, 56, 40)


def make_scans(arrays, roles=SEQUENCES):
    affine = np.diag([3.0, 3, 3, 1])
    return {role: Volume(Path(f"{role}.nii"), a, affine, None) for role, a in zip(roles, arrays, strict=True)}


@given(
    seed=st.integers(0, 500),
    shape=st.sampled_from([SHAPE, (36, 38, 30), (16, 18, 14), (30, 30, 1)]),
    tumour=st.booleans(),
    offset=st.sampled_from([0, -700.5]),
    roles=st.sets(st.sampled_from(SEQUENCES)),
)
def test_clean_phantom_passes(seed, shape, tumour, offset, roles):
    arrays, mask = phantom(seed, shape, tumour=tumour)
    scans = make_scans(arrays + offset)
    check_scan_content(scans, mask)
    check_scan_content({role: scans[role] for role in roles})


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (0, 1, 3, 2), (3, 0, 1, 2), (2, 1, 0, 3)])
def test_permuted_sequences_are_refused(order):
    arrays, mask = phantom(1, SHAPE)
    scans = make_scans(arrays[list(order)])
    for tumour in (None, mask, replace(scans["T1"], voxels=mask)):
        with pytest.raises(UserError, match="looks like a"):
            check_scan_content(scans, tumour)


def test_refusal_names_the_exchanged_files():
    with pytest.raises(
        UserError, match=r"the T1 \(T1.nii\) looks like a T1ce, and the T1ce \(T1ce.nii\) looks"
    ):
        check_scan_content(make_scans(phantom(1, SHAPE)[0][[1, 0, 2, 3]]))


@pytest.mark.parametrize("indices", [[0], [1], [2], [3], [2, 3]])
def test_unrelated_or_shifted_sequences_are_refused(indices):
    arrays = phantom(1, SHAPE)[0]
    for replacement in (phantom(2, SHAPE)[0], np.roll(arrays, 2, axis=2)):
        corrupted = arrays.copy()
        corrupted[indices] = replacement[indices] * (arrays[0] != 0)
        with pytest.raises(UserError, match="does not match the other sequences"):
            check_scan_content(make_scans(corrupted))


def test_rescaled_copy_of_a_sequence_is_refused():
    t1, _, t2, flair = phantom(1, SHAPE)[0]
    with pytest.raises(UserError, match="one image at two intensity scales"):
        check_scan_content(make_scans([t1, t1 * 1.5, t2, flair]))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int16])
def test_wraparound_is_refused_and_saturation_is_not(dtype):
    t2, limit = phantom(1, SHAPE)[0][2], np.iinfo(dtype).max
    scaled = (t2 * (limit / np.percentile(t2[t2 > 0], 95))).astype(int)
    check_scan_content(make_scans([scaled.clip(max=limit).astype(dtype)], ["T2"]))
    with pytest.raises(UserError, match=r"the T2 \(T2.nii\) wrapped around"):
        check_scan_content(make_scans([scaled.astype(dtype)], ["T2"]))


def test_real_cases_pass_and_their_corruptions_are_refused(real_data):
    cases = find_cases([real_data / "brats-2mm", real_data / "brats-1mm" / "BraTS-GLI-00000-000"])[0]
    refusals = []
    for index, (previous, scans) in enumerate(itertools.pairwise(map(read_scans, [cases[-1], *cases]))):
        check_scan_content(scans)
        if index % 10 == 5:
            refusals += [is_refused(each) for _, each in corrupt_scans(scans, previous, index)]
    assert np.mean(refusals) > 0.85
