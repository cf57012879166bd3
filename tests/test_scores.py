"""The scores of one pair of masks, against surface-distance, a plain scorer and brute force."""

from dataclasses import asdict

import numpy as np
import pytest
import surface_distance
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist

from nnunet_ext.brats.schemes import SCHEMES
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.lesions import TRACKS
from nnunet_ext.evaluation.scoring import Definitions, score_masks, score_region

from plain_scorer import plain_scores

spacings = st.sampled_from([(1, 1, 1), (0.5, 0.5, 1), (0.8594, 0.8594, 1.5), (3, 1, 2)])


def blobs(seed, shape, share, width):
    """Smooth random shapes that fill about `share` of the volume, up to its borders."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), width)
    return field > np.quantile(field, 1 - share) if share < 1 else np.ones(shape, bool)


@st.composite
def pairs(draw):
    shape = draw(st.tuples(*[st.integers(1, 24)] * 3))
    masks = st.builds(
        blobs,
        st.integers(0, 99),
        st.just(shape),
        st.sampled_from([0, 1e-9, 0.01, 0.1, 0.5, 1]),
        st.sampled_from([0, 1, 3]),
    )
    reference, other = draw(masks), draw(masks)
    return reference, draw(st.sampled_from([other, other | np.roll(reference, 1, 0), reference & ~other]))


def assert_equals_plain(reference, prediction, spacing, track):
    ours = asdict(score_region(reference, prediction, spacing, Definitions(track=track)))
    wanted = plain_scores(reference, prediction, spacing, *TRACKS[track])
    assert {name: ours[name] for name in wanted} == pytest.approx(wanted, abs=1e-9)
    return ours


@pytest.mark.parametrize("track", ["gli", "men", "met"])
@given(pairs(), spacings)
def test_equals_the_plain_scorer(track, pair, spacing):
    assert_equals_plain(*pair, spacing, track)


@pytest.mark.parametrize("seed", range(4))
def test_large_surfaces_near_and_far(seed):
    reference = blobs(seed, (60, 70, 50), 0.15, 6)
    prediction = blobs(seed + 9, reference.shape, 0.03 * seed, 4) | np.roll(reference, seed + 1, 1)
    assert_equals_plain(reference, prediction, (1, 0.7, 1.3), "gli")


def test_hundreds_of_lesions():
    rng = np.random.default_rng(0)
    reference, prediction = np.zeros((2, 38, 38, 38), bool)
    for corner in np.ndindex(6, 6, 6):
        for mask, shift in ((reference, 0), (prediction, rng.integers(0, 4, 3))):
            x, y, z = 6 * np.array(corner) + shift
            mask[x : x + 2, y : y + 2, z : z + 2] = rng.random((2, 2, 2)) < 0.7
    scores = assert_equals_plain(reference, prediction, (1, 1, 1), "met")
    assert scores["lesions_found"] + scores["lesions_missed"] > 200
    assert min(scores["lesions_missed"], scores["false_lesions"]) > 10


@given(pairs(), spacings, st.sampled_from([0.7, 1.0, 2.0, 5.0]))
def test_surface_dice_and_pooled_hd95(pair, spacing, tolerance):
    scores = score_region(*pair, spacing, Definitions(hd95_definition="pooled", nsd_tolerance_mm=tolerance))
    present = [mask.any() for mask in pair]
    if not all(present):
        wanted = (0, 374, 0, 0, 0) if any(present) else (1, 0, 1, 1, 1)
        assert (scores.dice, scores.hd95, scores.nsd, scores.sensitivity, scores.precision) == wanted
        return
    distances = surface_distance.compute_surface_distances(*pair, spacing)
    assert scores.nsd == pytest.approx(
        surface_distance.compute_surface_dice_at_tolerance(distances, tolerance)
    )
    apart = cdist(
        *(
            np.argwhere(ndimage.distance_transform_cdt(np.pad(mask, 1), "taxicab") == 1) * spacing
            for mask in pair
        )
    )
    assert scores.hd95 == pytest.approx(np.percentile(np.r_[apart.min(0), apart.min(1)], 95))
    shared = (pair[0] & pair[1]).sum()
    assert (scores.sensitivity, scores.precision) == pytest.approx([shared / mask.sum() for mask in pair])
    assert scores.prediction_ml == pytest.approx(pair[1].sum() * np.prod(spacing) / 1000)


def test_each_side_is_decoded_by_its_own_scheme():
    reference = np.arange(5).reshape(5, 1, 1)  # with a resection cavity, which is in no region
    prediction = np.array([0, 2, 1, 3, 0]).reshape(5, 1, 1)
    scores = score_masks(reference, prediction, (10, 10, 10), (SCHEMES["brats2024"], SCHEMES["msd"]))
    assert [(s.dice, s.reference_ml) for s in scores.values()] == [(1, 3), (1, 2), (1, 1)]
    with pytest.raises(UserError, match=r"labels \[4\]"):
        score_masks(reference, prediction, (1, 1, 1), (SCHEMES["msd"], SCHEMES["msd"]))
