import os

import pytest
import torch
from safetensors.torch import save_file

from pyro_amortize.io.files import read_tensors, write_tensors


@pytest.fixture
def path(tmp_path):
    write_tensors(tmp_path / "file", {"a": torch.arange(6.0)}, {"sites": ["mu"]}, "guide", 2)
    return tmp_path / "file"


def test_round_trip_of_shared_and_strided_tensors(path):
    matrix = torch.randn(3, 4, requires_grad=True)
    tensors = {"a": matrix, "b": matrix.T, "c": torch.tensor(True), "d": torch.ones(1).expand(3)}
    write_tensors(path, tensors, {"sizes": {"rows": [1, None]}}, "guide", 1)
    found, metadata, version = read_tensors(path, "guide", 2)
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert (metadata, version) == ({"sizes": {"rows": [1, None]}}, 1)


def test_a_missing_folder_is_made(tmp_path):
    path = tmp_path / "runs" / "first" / "file"
    write_tensors(path, {}, {"sites": ["mu"]}, "guide", 2)
    assert read_tensors(path, "guide", 2)[1] == {"sites": ["mu"]}


def test_every_cut_is_called_truncated(path):
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="is truncated"):
            read_tensors(path, "guide", 2)


def test_foreign_and_newer_files(path):
    with pytest.raises(ValueError, match="newer format"):
        read_tensors(path, "guide", 1)
    with pytest.raises(ValueError, match=r"foreign.*holds a guide"):
        read_tensors(path, "checkpoint", 2)
    for write in (lambda tensors: save_file(tensors, path), lambda tensors: torch.save(tensors, path)):
        write({"a": torch.ones(1)})
        with pytest.raises(ValueError, match="is a foreign file"):
            read_tensors(path, "guide", 2)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def fail(descriptor):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        write_tensors(path, {}, {}, "guide", 2)
    assert read_tensors(path, "guide", 2)[1] == {"sites": ["mu"]}
    assert list(path.parent.iterdir()) == [path]
