"""A NIfTI volume gives nibabel's values, box by box."""

import pickle

import nibabel
import numpy as np
import pytest
import torch

from snugfit import slides
from snugfit.errors import InputError

VOXELS = np.random.default_rng(0).normal(0, 300, (21, 17, 13, 2))
ALL = (slice(None),) * 5


def saved(path, voxels, stored="f4", kind=nibabel.Nifti1Image):
    image = kind(
        voxels,
        np.diag([0.5, 0.7, 2, 1]),
        kind.header_class(endianness=np.dtype(stored).str[0].strip("|") or "<"),
    )
    image.set_data_dtype(stored)
    nibabel.save(image, path)
    return path


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("stored", ["f4", ">f8", "i2", "u1"])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_any_box_equals_nibabels_whole(name, stored, kind, tmp_path):
    volume = slides.open_volume(path := saved(tmp_path / name, VOXELS, stored, kind))
    want = torch.from_numpy(nibabel.load(path).get_fdata()).float().permute(3, 0, 1, 2)[None]
    assert volume.spacing == pytest.approx((0.5, 0.7, 2))
    box = slice(1), slice(1, 2), slice(3, 20), slice(5, 6), slice(2, 13)
    torch.testing.assert_close(volume.read(box), want[box])
    torch.testing.assert_close(pickle.loads(pickle.dumps(volume)).read(ALL), want)


def test_labels_are_whole_numbers_even_if_they_were_scaled(tmp_path):
    labels = (VOXELS[..., 0] // 200).clip(0, 3) + 300
    path = saved(tmp_path / "a.nii", labels, "u1")
    np.testing.assert_array_equal(
        slides.open_volume(path, torch.int64).read(ALL), labels[None, None]
    )
    with pytest.raises(InputError, match="uint8 cannot hold"):
        slides.open_volume(path, torch.uint8).read(ALL)


@pytest.mark.parametrize("share", [0, 0.005, 0.9])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_truncated_volume_is_named(name, share, tmp_path):
    data = saved(path := tmp_path / name, VOXELS).read_bytes()
    path.write_bytes(data[: int(len(data) * share)])
    with pytest.raises(InputError, match=rf"{name}: it is (.*truncated|not a NIfTI)"):
        slides.open_volume(path).read(ALL)


def test_a_series_of_vectors_is_refused(tmp_path):
    with pytest.raises(InputError, match="two axes"):
        slides.open_volume(saved(tmp_path / "a.nii", np.zeros((4, 4, 4, 2, 3))))
