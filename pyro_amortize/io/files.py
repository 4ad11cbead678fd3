"""Files of tensors and JSON metadata, as safetensors: no pickle, checksummed, never half written."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

LOCK = ".lock"
_KEY = "pyro_amortize"
_LONGEST_HEADER = 100_000_000  # The format's own limit.


class OtherKindError(ValueError):
    """The file is one of ours, but holds something else than was asked for."""


@contextmanager
def locked(folder: str | Path) -> Iterator[None]:
    """Be the folder's only writer inside the block. The system frees the lock of a process that is killed."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(Path(folder) / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"Another run is writing to {folder}. Wait for it, or use another folder.") from None
    with held:
        yield


def write_tensors(
    path: str | Path, tensors: Mapping[str, Tensor], metadata: dict[str, Any], kind: str, version: int
) -> None:
    """Write a file atomically."""
    path = Path(path)
    # The format takes only contiguous tensors that share no memory.
    copies = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    label = {"kind": kind, "version": version, "metadata": json.loads(json.dumps(metadata))}
    content = save(copies, {_KEY: json.dumps(label | {"checksum": _checksum(copies, label["metadata"])})})
    write_atomically(path, content)


def write_atomically(path: Path, content: bytes) -> None:
    """A process that dies meanwhile leaves the old file intact."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_tensors(
    path: str | Path, kind: str, newest_version: int
) -> tuple[dict[str, Tensor], dict[str, Any], int]:
    """Return a file's tensors (on the CPU), its metadata and its format version.

    Raises a `ValueError` that says whether the file is damaged, foreign or of a newer format.
    """
    foreign = f"{path} is a foreign file, not a pyro_amortize {kind}"
    with Path(path).open("rb") as stream:
        start = stream.read(9)
    # A safetensors file opens with the length of its JSON header, then the header.
    if int.from_bytes(start[:8], "little") > _LONGEST_HEADER or start[8:] not in (b"", b"{"):
        raise ValueError(f"{foreign}: it is not in the safetensors format.")
    try:
        with safe_open(path, framework="pt") as file:
            try:
                label = json.loads((file.metadata() or {})[_KEY])
                found_kind, version, metadata = label["kind"], int(label["version"]), dict(label["metadata"])
            except (KeyError, TypeError, ValueError):
                raise ValueError(f"{foreign}: another program wrote it.") from None
            if found_kind != kind:
                raise OtherKindError(f"{foreign}: it holds a {found_kind}.")
            if version > newest_version:
                raise ValueError(
                    f"{path} has a newer format (version {version}) than this release reads "
                    f"(up to {newest_version}). Upgrade pyro_amortize."
                )
            # Copies, because the tensors would otherwise be mapped to a file that may change.
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
    # Files of the first release have none, and no other key.
    if label.keys() - {"kind", "version", "metadata"} and label.get("checksum") != _checksum(
        tensors, metadata
    ):
        raise ValueError(f"{path} is damaged: its checksum shows that a value or a size has changed.")
    return tensors, metadata, version


def _checksum(tensors: Mapping[str, Tensor], metadata: Any) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else b"")
    return digest.hexdigest()
