"""Reads NIfTI, NRRD and MHA volumes, checks them, and puts them on one grid."""

import filecmp
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import apply_read_scaling
from nibabel.wrapstruct import WrapStructError

from nnunet_ext.brats.geometry import get_affine_mm, get_unit_scaling, has_unambiguous_affine
from nnunet_ext.brats.itk_files import ITK_SUFFIXES, read_itk_header, read_itk_voxels
from nnunet_ext.errors import UserError

MAX_VOXELS = 512**3 * 2
GRID_TOLERANCE = 0.25  # in voxels, at the corners: cosines rounded to 0.001 pass, half a voxel does not
MAX_LABEL_STEP = 0.25  # the largest scl_slope that counts as the quantisation of whole labels
_PIECE = 2**18
_READ_ERRORS: tuple[Any, ...] = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    RuntimeError,  # SimpleITK
    isal_zlib.error,
    ImageFileError,
    HeaderDataError,
    WrapStructError,
)


@dataclass(frozen=True)
class Volume:
    path: Path
    voxels: np.ndarray  # (X, Y, Z)
    affine: np.ndarray  # to RAS, in mm
    header: Any  # of the file, as nibabel read it
    is_verbatim: bool = False  # whether a byte copy of `path` gives any NIfTI reader these values and affine

    @property
    def spacing(self) -> np.ndarray:
        return nib.affines.voxel_sizes(self.affine)

    @cached_property
    def value_range(self) -> tuple[float, float]:
        """The minimum and the maximum; NaN if any voxel is."""
        return float(self.voxels.min()), float(self.voxels.max())

    def oriented(self, target: np.ndarray) -> "Volume":
        """The same volume with its axes flipped and permuted to run like those of the affine `target`."""
        turn = nib.io_orientation(np.linalg.solve(target, self.affine))  # relative, so any tilt cancels
        affine = self.affine @ nib.orientations.inv_ornt_aff(turn, self.voxels.shape)
        return replace(self, voxels=nib.apply_orientation(self.voxels, turn), affine=affine)

    def on_grid_of(self, reference: "Volume") -> np.ndarray:
        """The voxels as `reference` orders its own. Grids that really differ are an error."""
        turned = self.oriented(reference.affine)
        if turned.voxels.shape != reference.voxels.shape:
            raise UserError(
                f"{self.path} has {turned.voxels.shape} voxels, but {reference.path} has "
                f"{reference.voxels.shape}. Resample them to one grid."
            )
        corners = np.array([(*c, 1) for c in itertools.product(*((0, n) for n in reference.voxels.shape))])
        apart = np.linalg.norm(corners @ (turned.affine - reference.affine).T, axis=1).max()
        if apart > GRID_TOLERANCE * reference.spacing.min():
            raise UserError(
                f"the headers of {self.path} and {reference.path} place their voxels up to {apart:.3g} mm "
                "apart. Resample them to one grid, or correct the wrong header."
            )
        return turned.voxels

    @cached_property
    def digest(self) -> bytes:
        """Of the intensities alone: editions store one scan in other orientations and number types."""
        flat = self.voxels.ravel("K")
        values = flat[flat != 0].astype(np.float32, copy=False)
        values.sort()
        return hashlib.sha256(values.data).digest()

    def save(self, path: Path, voxels: np.ndarray) -> None:
        """Writes `voxels`, (X, Y, Z) or (X, Y, Z, K), unscaled and with this volume's geometry and units."""
        kind = nib.Nifti2Image if isinstance(self.header, nib.Nifti2Header) else nib.Nifti1Image
        scaling = np.eye(4) if self.header is None else get_unit_scaling(self.header)
        image = kind(voxels, np.linalg.solve(scaling, self.affine), self.header, dtype=voxels.dtype)
        image.header["cal_min"] = image.header["cal_max"] = 0  # the scan's window would hide a mask
        with path.open("wb") as file:
            # Without a time or a name in the gzip header, equal voxels give equal bytes.
            packed = path.suffix.lower() == ".gz"
            with igzip.IGzipFile("", "wb", 2, file, mtime=0) if packed else file as stream:
                image.to_stream(stream)


def is_gzipped(path: Path) -> bool:
    """By content, since browsers unpack a download and keep its name."""
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


@contextmanager
def _open_image(path: Path) -> Iterator[tuple[Any, Callable[[], np.ndarray]]]:
    """Yields the file's header and a function that reads its scaled voxels. Skips NIfTI extensions."""
    try:
        if path.suffix.lower() in ITK_SUFFIXES:
            yield read_itk_header(path), partial(read_itk_voxels, path)
            return
        with (igzip.open if is_gzipped(path) else open)(path, "rb") as file:
            start = file.read(nib.Nifti2Header.sizeof_hdr)
            for kind in (nib.Nifti1Header, nib.Nifti2Header):
                if kind.may_contain_header(start):
                    header = kind(start[: kind.sizeof_hdr])
                    yield header, partial(_read_nifti_voxels, file, header)
                    return
            raise ValueError("it has no NIfTI header")
    except _READ_ERRORS as error:
        lines = str(error).strip().split("\n")
        cause = lines[-1 if isinstance(error, RuntimeError) else 0]  # ITK starts with its source location
        raise UserError(f"cannot read {path}, which may be empty or cut short ({cause}).") from error
    except MemoryError as error:
        raise UserError(f"there is not enough memory to read {path}.") from error


def count_channels(path: Path) -> int:
    """How many volumes a file's header declares; 0 if it has no header."""
    with suppress(UserError), _open_image(path) as (header, _):
        return math.prod(header.get_data_shape()[3:])
    return 0


def read_affine(path: Path) -> np.ndarray:
    """As `Volume.affine`, without reading the voxels."""
    with _open_image(path) as (header, _):
        return get_affine_mm(header, path)


def read_volumes(path: Path, count: int) -> list[Volume]:
    """The `count` volumes that a file must hold."""
    with _open_image(path) as (header, read_voxels):
        shape, dtype = header.get_data_shape(), header.get_data_dtype()
        if len(shape) < 3 or min(shape) < 1 or math.prod(shape[3:]) != count:
            wanted = "three axes" if count == 1 else f"three axes and {count} channels"
            raise UserError(f"{path} has the shape {shape}, not {wanted}.")
        if math.prod(shape) > MAX_VOXELS:
            raise UserError(f"{path} has {shape} voxels; the limit is {MAX_VOXELS:,} in all.")
        affine = get_affine_mm(header, path)
        if dtype.kind not in "iuf":
            raise UserError(f"{path} holds values of type {dtype}, not plain numbers.")
        voxels = read_voxels().reshape((*shape[:3], count), order="F")
    is_verbatim = path.suffix.lower() not in ITK_SUFFIXES and has_unambiguous_affine(header)
    return [Volume(path, voxels[..., channel], affine, header, is_verbatim) for channel in range(count)]


def _read_nifti_voxels(file: Any, header: Any) -> np.ndarray:
    dtype = header.get_data_dtype()
    file.seek(max(header.get_data_offset(), header.single_vox_offset))
    stored = _read_array(file, math.prod(header.get_data_shape()), dtype)
    return apply_read_scaling(stored.astype(dtype.newbyteorder("="), copy=False), *header.get_slope_inter())


def _read_array(file: Any, size: int, dtype: np.dtype) -> np.ndarray:
    """In pieces that stay in the cache; one large read would pass through a second copy of the whole."""
    array = np.empty(size, dtype)
    content = array.view(np.uint8)
    for start in range(0, len(content), _PIECE):
        piece = content[start : start + _PIECE]
        if file.readinto(piece) < len(piece):
            raise EOFError("it ends before its last voxel")
    file.read(1)  # gzip verifies its checksum only at the end of the stream
    return array


def read_volume(path: Path) -> Volume:
    return read_volumes(path, 1)[0]


def are_copies(first: Path, second: Path) -> bool:
    """Whether two files hold the same voxels in the same places, however they are packed."""
    if first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False):
        return True
    ours, theirs = (read_volumes(path, count_channels(path) or 1) for path in (first, second))
    return len(ours) == len(theirs) and all(
        np.allclose(a.affine, b.affine, atol=1e-3) and np.array_equal(a.voxels, b.voxels, equal_nan=True)
        for a, b in zip(ours, theirs, strict=True)
    )


def read_mask(path: Path) -> tuple[Volume, set[int]]:
    """The mask as uint8, and the labels that occur in it."""
    volume = read_volume(path)
    voxels = volume.voxels
    flat = voxels.ravel("K")
    found = np.unique(flat[flat != 0])
    labels = np.round(found)
    # Scaled integers are off by up to half a step: under a uint8 header, nibabel stores 1 of 4 as 1.0039.
    slope = abs(volume.header.get_slope_inter()[0] or 1)
    tolerance = 1e-3 + (slope / 2 if slope <= MAX_LABEL_STEP else 0)
    if (
        odd := found[~np.isclose(found, labels, rtol=0, atol=tolerance) | (labels < 0) | (labels > 255)]
    ).size:
        raise UserError(f"{path} holds the value {odd[0]:g}. Labels are whole numbers from 0 to 255.")
    voxels = voxels if np.array_equal(found, labels) else np.round(voxels)
    return replace(volume, voxels=voxels.astype(np.uint8, copy=False)), {int(label) for label in labels}
