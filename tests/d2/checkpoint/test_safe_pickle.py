"""The pickle and torch formats that `read_checkpoint` accepts and rejects."""

import pickle
import struct
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from rawdet import RawError
from rawdet.d2.checkpoint.loading import read_checkpoint
from tests.support.helpers import RELEASE_0_2_DIRECTORY


def convert_to_lists(state_dict):
    return {key: value.tolist() for key, value in state_dict.items()}


@pytest.mark.parametrize("protocol", range(6))
def test_read_checkpoint_preserves_pickled_arrays(tmp_path, protocol):
    grid = np.arange(6.0).reshape(2, 3)
    expected = OrderedDict(
        plain=grid.astype("f4"),
        fortran=np.asfortranarray(grid),
        big_endian=grid.astype(">i4"),
        empty=np.zeros((0, 3), "f2"),
        scalar=np.int64(7),
        tensor=torch.tensor(grid),
        parameter=torch.nn.Parameter(torch.tensor(grid + 1)),
        annotated=torch.nn.Parameter(torch.tensor(grid + 2)),
    )
    expected["annotated"].note = "frozen"
    (tmp_path / "w.pkl").write_bytes(pickle.dumps({"model": expected}, protocol))
    actual = read_checkpoint(str(tmp_path / "w.pkl"))["model"]
    assert convert_to_lists(actual) == convert_to_lists(expected)
    (tmp_path / "w.pkl").write_bytes(pickle.dumps({"model": {"w": np.array([None])}}, protocol))
    with pytest.raises(RawError, match="expected a numeric array, got dtype O"):
        read_checkpoint(str(tmp_path / "w.pkl"))


def test_read_checkpoint_accepts_python_2_caffe2_pickle(tmp_path):
    def encode_str(value):  # the SHORT_BINSTRING opcode, for Python 2's str
        return b"U" + bytes([len(value)]) + value

    dtype = b"cnumpy\ndtype\n" + encode_str(b"f4") + b"K\0K\1\x87R(K\3" + encode_str(b"<")
    dtype += b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + encode_str(b"b")
    array += b"\x87R(K\1K\2\x85" + dtype + b"\x89" + encode_str(struct.pack("<2f", -1.5, 3)) + b"tb"
    blobs = b"}(" + encode_str(b"conv1_w") + array + encode_str(b"conv1_w_momentum") + array + b"u"
    (tmp_path / "R-50.pkl").write_bytes(b"\x80\2}" + encode_str(b"blobs") + blobs + b"s.")
    checkpoint = read_checkpoint(str(tmp_path / "R-50.pkl"))
    assert convert_to_lists(checkpoint["model"]) == {"conv1_w": [-1.5, 3]}
    assert checkpoint["__author__"] == "Caffe2"


@pytest.mark.parametrize("module", [b"numpy.core", b"numpy._core"])
def test_read_checkpoint_accepts_numpy_scalars(tmp_path, module):
    torch.save({"model": {"w": torch.ones(1)}, "best": np.float32(0.25)}, tmp_path / "a.pth")
    with (
        zipfile.ZipFile(tmp_path / "a.pth") as source,
        zipfile.ZipFile(tmp_path / "b.pth", "w") as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core", module))
    assert read_checkpoint(str(tmp_path / "b.pth"))["best"] == 0.25


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_zipped", [True, False])
@pytest.mark.parametrize("protocol", [4, 5])
def test_read_checkpoint_distinguishes_unsupported_protocol_from_corruption(
    tmp_path, protocol, is_zipped
):
    path = tmp_path / "w.pth"
    checkpoint = {"model": {"w": torch.ones(1)}}
    torch.save(checkpoint, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zipped)
    with pytest.raises(RawError, match=f"w.pth: was saved with pickle protocol {protocol}, "):
        read_checkpoint(str(path))
    path.write_bytes(pickle.dumps({}, protocol))
    with pytest.raises(RawError, match="not from torch.save"):
        read_checkpoint(str(path))


def test_read_checkpoint_rejects_unsafe_torch_version(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.5.1+cu121"))
    with pytest.raises(RawError, match="install torch 2.6 or later"):
        read_checkpoint(str(RELEASE_0_2_DIRECTORY / "adaptive/model_final.pth"))
