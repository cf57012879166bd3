"""Units, contradictory headers, scaled masks, NaN backgrounds, NRRD and MHA."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from nnunet_ext.brats.cases import Case
from nnunet_ext.brats.phantoms import phantom
from nnunet_ext.brats.scans import read_scans
from nnunet_ext.brats.volumes import count_channels, read_mask, read_volume, read_volumes
from nnunet_ext.errors import UserError

AFFINE = nib.affines.from_matvec(Rotation.from_euler("xz", [0.3, 2]).as_matrix() * [2, 3, -4], [5, -7, 11])
SCANS, MASK = phantom(0, (16, 18, 14))


def write_nifti(path, voxels=SCANS[0], affine=AFFINE, *, qform=None, unit="mm", dtype=None, **fields):
    image = nib.Nifti1Image(voxels, affine, dtype=dtype)
    image.set_qform(affine if qform is None else qform, "scanner", update_affine=False)
    image.header.set_xyzt_units(unit, "sec")
    for name, value in fields.items():
        image.header[name] = value
    nib.save(image, path)
    return path


@pytest.mark.parametrize(("unit", "per_mm"), [("meter", 1e-3), ("micron", 1e3), ("mm", 1), ("unknown", 1)])
def test_affine_is_read_in_mm_and_saved_in_the_source_unit(tmp_path, unit, per_mm):
    source = write_nifti(tmp_path / "scan.nii", affine=np.diag([*[per_mm] * 3, 1]) @ AFFINE, unit=unit)
    volume = read_volume(source)
    assert np.allclose(volume.affine, AFFINE, atol=1e-5)
    assert volume.is_verbatim == (per_mm == 1)
    volume.save(tmp_path / "mask.nii", MASK)
    for field in ("xyzt_units", "srow_x", "pixdim", "qform_code", "sform_code"):
        assert np.array_equal(nib.load(tmp_path / "mask.nii").header[field], nib.load(source).header[field])


@pytest.mark.parametrize(("unit", "scale"), [("meter", 1), ("micron", 1), ("mm", 1e-3), ("unknown", 1e3)])
def test_implausible_unit_is_refused(tmp_path, unit, scale):
    with pytest.raises(UserError, match="xyzt_units"):
        read_volume(write_nifti(tmp_path / "a.nii", affine=np.diag([*[scale] * 3, 1]) @ AFFINE, unit=unit))


@pytest.mark.parametrize("qform_code", [0, 1])
def test_pixdim_that_contradicts_the_sform_is_refused(tmp_path, qform_code):
    path = write_nifti(tmp_path / "a.nii", qform=AFFINE @ np.diag([1, 1, 2, 1]), qform_code=qform_code)
    with pytest.raises(UserError, match="2 x 3 x 8 in pixdim and 2 x 3 x 4 in the sform"):
        read_volume(path)


@pytest.mark.parametrize("change", [np.diag([-1, 1, 1, 1]), nib.affines.from_matvec(np.eye(3), [0, 9, 0])])
def test_qform_that_contradicts_the_sform_is_not_verbatim(tmp_path, change):
    volume = read_volume(write_nifti(tmp_path / "a.nii", qform=change @ AFFINE))
    assert np.allclose(volume.affine, AFFINE, atol=1e-5)
    assert not volume.is_verbatim


@given(labels=st.sets(st.integers(1, 40), min_size=1), dtype=st.sampled_from([np.uint8, np.int8, np.int16]))
def test_mask_that_nibabel_scaled_gives_its_labels(tmp_path_factory, labels, dtype):
    expected = np.resize([0, *sorted(labels)], (4, 5, 6))
    path = write_nifti(tmp_path_factory.getbasetemp() / "scaled.nii", expected.astype(float), dtype=dtype)
    mask, found = read_mask(path)
    assert np.array_equal(mask.voxels, expected)
    assert found - {0} == labels


def test_scaled_probability_map_is_no_mask(tmp_path):
    with pytest.raises(UserError, match="whole numbers"):
        read_mask(write_nifti(tmp_path / "a.nii", np.resize([0, 0.97, 4], (4, 5, 6)), dtype=np.uint8))


def test_nan_is_background_only_outside_the_tissue(tmp_path):
    case = Case("a", {"T1": [tmp_path / "a.nii"]})
    write_nifti(case.file("T1"), np.where(SCANS[0] > 0, SCANS[0], np.nan))
    scan = read_scans(case, ["T1"])["T1"]
    assert np.array_equal(scan.voxels, SCANS[0])
    assert not scan.is_verbatim
    holed = SCANS[0].astype(float)
    holed[8, 9, 7] = np.nan
    for voxels in (holed, np.full_like(holed, np.nan), np.where(SCANS[0] > 0, SCANS[0], np.inf)):
        write_nifti(case.file("T1"), voxels)
        with pytest.raises(UserError, match=r"NaN within the tissue|every voxel"):
            read_scans(case, ["T1"])


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_itk_formats_equal_nifti(tmp_path, suffix, compressed):
    images = [SimpleITK.ReadImage(write_nifti(tmp_path / "a.nii", scan)) for scan in SCANS]
    path = tmp_path / f"a{suffix}"
    for image, count in ((SimpleITK.Compose(images), 4), (SimpleITK.JoinSeries(images), 4), (images[0], 1)):
        SimpleITK.WriteImage(image, path, compressed)
        assert count_channels(path) == count
        volumes = read_volumes(path, count)
        assert np.array_equal([volume.voxels for volume in volumes], SCANS[:count])
        assert np.allclose(volumes[0].affine, AFFINE, atol=1e-4)
        assert not volumes[0].is_verbatim
    volumes[0].save(tmp_path / "mask.nii.gz", MASK)
    assert np.array_equal(read_mask(tmp_path / "mask.nii.gz")[0].on_grid_of(volumes[0]), MASK)
    for size in (path.stat().st_size - 300, 0):
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(UserError, match="cannot read"):
            read_volume(path)


@pytest.mark.parametrize(("detached", "suffix"), [(".nhdr", ".nrrd"), (".mhd", ".mha")])
def test_itk_header_with_external_data_is_refused(tmp_path, detached, suffix):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(SCANS[0]), tmp_path / f"a{detached}")
    with pytest.raises(UserError, match="voxels are in another file"):
        read_volume((tmp_path / f"a{detached}").rename(tmp_path / f"a{suffix}"))
