"""Zarr arrays that grow along `dataset`, and in which every chunk has a file, so that a lost one shows."""

import hashlib
import itertools
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np

from pyro_amortize.internals import exclusive
from pyro_amortize.results.padding import blank

CHUNK_VALUES, MAX_CHUNK_ROWS = 2**20, 2**14
MAX_NAME = 200  # bytes; file systems take 255
# What Zarr, or the file system, reads as more than a name.
_UNSAFE = re.compile(
    r"[\\\x00-\x1f]|^\.|(?<=^zarr)\.(?=json$)" + (r'|[<>:"|?*]|[. ]$' if os.name == "nt" else "")
)
_WIDER = ".wider"  # the start of the name of a copy that is to replace an array


def file_name(name: str, folder: Path) -> str:
    """A name that is free in the folder. Characters that cannot be used are written as in a URL."""
    key = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name) or "%"
    if len(key.encode()) > MAX_NAME:
        key = key[: MAX_NAME // 8] + hashlib.sha256(key.encode()).hexdigest()[:16]
    while (folder / key).exists():  # as "A" does beside "a", on some file systems
        key += "_"
    return key


@contextmanager
def _every_chunk() -> Iterator[None]:
    """Zarr would leave out a chunk of blanks. An array keeps the setting that it was opened under."""
    import zarr

    with exclusive(), zarr.config.set({"array.write_empty_chunks": True}):
        yield


class Column:
    """The array in the folder `path`."""

    def __init__(self, path: Path, mode: Any = "r+") -> None:
        import zarr

        self.path, wider = path, path.with_name(_WIDER + path.name)
        if mode == "r+" and not path.exists() and wider.exists():  # a run was killed in `_promote`
            wider.rename(path)
        with _every_chunk():
            self.array: Any = zarr.open_array(path, mode=mode)
        self.dims: Sequence[str] = cast(Any, self.array).metadata.dimension_names

    @classmethod
    def create(
        cls, path: Path, like: np.ndarray, dims: Sequence[str], attributes: dict[str, Any]
    ) -> "Column":
        """An array with no rows yet."""
        import zarr

        axis, shape, chunks = dims.index("dataset"), list(like.shape), [max(n, 1) for n in like.shape]
        rows = CHUNK_VALUES * like.shape[axis] // max(like.size, 1)
        shape[axis], chunks[axis] = 0, int(np.clip(rows, 1, MAX_CHUNK_ROWS))
        is_draws = like.dtype.kind == "f" and "draw" in dims
        zarr.create_array(
            path,
            shape=tuple(shape),
            chunks=tuple(chunks),
            dtype=str if like.dtype.kind in "OUT" else like.dtype,
            fill_value=blank(like.dtype).item(),
            compressors=None if is_draws else "auto",  # draws do not compress
            dimension_names=dims,
            attributes=attributes,
            overwrite=True,
        )
        return cls(path)

    def read(self, rows: slice) -> np.ndarray:
        return self.array[self._index(rows)]

    def write(self, values: np.ndarray | None, rows: slice, lengths: dict[str, int]) -> None:
        """Put values, or blanks, in the last `rows`, and widen the array's dimensions to `lengths`."""
        if values is not None and values.dtype.kind in "biuf" and self.array.dtype.kind in "biuf":
            self._promote(np.promote_types(values.dtype, self.array.dtype))
        array, before = self.array, set(self._chunks(self.array.shape))
        array.resize(tuple(rows.stop if dim == "dataset" else lengths[dim] for dim in self.dims))
        earlier = [rows.start if dim == "dataset" else lengths[dim] for dim in self.dims]
        self._fill(chunk for chunk in self._chunks(earlier) if chunk not in before)
        shape = tuple(rows.stop - rows.start if dim == "dataset" else lengths[dim] for dim in self.dims)
        if values is None or values.shape != shape:
            narrow, values = values, np.full(shape, array.fill_value, array.dtype)
            if narrow is not None:
                values[tuple(map(slice, narrow.shape))] = narrow
        array[self._index(rows)] = values

    def lost_chunk(self, shape: Sequence[int]) -> Path | None:
        """A file, of those that hold this much of the array, that is missing or cut short."""
        array = self.array
        least = 1 if array.compressors else math.prod(array.chunks) * array.dtype.itemsize
        files = map(self._file, self._chunks(shape))
        return next((file for file in files if not file.is_file() or file.stat().st_size < least), None)

    def fill_gaps(self) -> None:
        """Give a file to each chunk that has none."""
        self._fill(chunk for chunk in self._chunks(self.array.shape) if not self._file(chunk).exists())

    def _promote(self, dtype: np.dtype) -> None:
        """Copy the array to a wider type, as when a later data set needs float64."""
        array, count = self.array, self.array.shape[self.dims.index("dataset")]
        if dtype == array.dtype:
            return
        lengths, step = (
            dict(zip(self.dims, array.shape, strict=True)),
            array.chunks[self.dims.index("dataset")],
        )
        like = np.empty([1 if dim == "dataset" else lengths[dim] for dim in self.dims], dtype)
        wider = Column.create(
            self.path.with_name(_WIDER + self.path.name), like, self.dims, dict(array.attrs)
        )
        for start in range(0, count, step):
            rows = slice(start, min(start + step, count))
            wider.write(self.read(rows).astype(dtype), rows, lengths)
        narrow = self.path.rename(self.path.with_name(".narrow" + self.path.name))
        self.array = Column(self.path).array
        shutil.rmtree(narrow)

    def _fill(self, chunks: Iterable[tuple[int, ...]]) -> None:
        for chunk in chunks:
            self.array.set_block_selection(chunk, self.array.fill_value)

    def _chunks(self, shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
        counts = (math.ceil(length / size) for length, size in zip(shape, self.array.chunks, strict=True))
        return itertools.product(*map(range, counts))

    def _file(self, chunk: tuple[int, ...]) -> Path:
        return self.path.joinpath("c", *map(str, chunk))

    def _index(self, rows: slice) -> tuple[slice, ...]:
        return tuple(rows if dim == "dataset" else slice(None) for dim in self.dims)
