"""Plain functions of tensors as kernels."""

import torch

from pyro_amortize.density.graph.nodes import Builder, Level
from pyro_amortize.density.graph.recording import record
from pyro_amortize.density.native.kernel import NativeKernel


def graph_of(function, z, *data):
    """`z` is one point. Each of `data` has a row for each data set."""
    levels = [Level.POINT] + [Level.DATA] * len(data)
    return record(function, [z, *(x[0] for x in data)], levels, Builder(), with_places=True)


def in_machine_code(function, z, *data):
    """Of a function that gives a list of tensors. It then takes points (data sets, n, d)."""
    return NativeKernel(graph_of(function, z, *data)).prepare(len(data[0]) if data else 1, data)


def by_torch(function, z, *data):
    rows = [[function(point, *(x[row] for x in data)) for point in points] for row, points in enumerate(z)]
    count = len(rows[0][0])
    return [torch.stack([torch.stack([x[i] for x in row]) for row in rows]).to(z.dtype) for i in range(count)]
