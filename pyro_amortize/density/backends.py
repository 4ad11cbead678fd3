"""From a recorded log density to its kernels, which are kept for later runs of the same graph."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from pyro_amortize.density.graph.algebra import Algebra
from pyro_amortize.density.graph.kernels import Kernel, TorchKernel
from pyro_amortize.density.graph.loops import Vectorised
from pyro_amortize.density.graph.nodes import Graph
from pyro_amortize.density.graph.recording import record
from pyro_amortize.density.native.kernel import NativeKernel
from pyro_amortize.density.native.statements import UnbuildableError

MAX_KEPT_GRAPHS, MAX_KEPT_ELEMENTS = 64, 2**25  # a graph holds an example of each of its tensors

_kept: dict[bytes, "Kernels"] = {}  # the least recently used come first


def kernels_of(graph: Graph) -> "Kernels":
    digest = graph.digest()
    _kept[digest] = kernels = _kept.pop(digest, None) or Kernels(graph)
    while _kept and (
        len(_kept) > MAX_KEPT_GRAPHS or sum(x.elements for x in _kept.values()) > MAX_KEPT_ELEMENTS
    ):
        del _kept[next(iter(_kept))]
    return kernels


class Kernels:
    """The kernels of a graph `(z, *data) -> outputs`, each made when it is first needed."""

    def __init__(self, recorded: Graph) -> None:
        algebra, vectorised = Algebra(keeps_detach=True), Vectorised(recorded)
        graph = _record_again(recorded, vectorised, algebra)
        self.value_graph = Graph(graph.inputs, [x if x.shape else algebra.total(x) for x in graph.outputs])
        self.elements = _stored_elements(self.value_graph)
        self._loops = vectorised.loops  # the graphs know them only by number
        self._native: dict[bool, NativeKernel | str] = {}
        self._torch: dict[tuple[bool, str], TorchKernel] = {}

    @cached_property
    def gradient_graph(self) -> Graph:
        def differentiated(z: Tensor, *data: Tensor) -> list[Tensor]:
            (value,) = self.value_graph.run(z.requires_grad_(), *data)
            return [value, torch.autograd.grad(value, z)[0] if value.requires_grad else torch.zeros_like(z)]

        with torch.enable_grad():
            graph = _record_again(self.value_graph, differentiated, Algebra(keeps_detach=False))
        self.elements += _stored_elements(graph)
        return graph

    def candidates(self, gradient: bool, native: bool) -> Iterator[Kernel]:
        """The fastest first. The next is asked for if one does not agree with the model."""
        graph, reason = self.gradient_graph if gradient else self.value_graph, "compile is False"
        if native:
            if gradient not in self._native:
                try:
                    self._native[gradient] = NativeKernel(graph)
                except UnbuildableError as error:
                    self._native[gradient] = str(error)
            kernel = self._native[gradient]
            reason = kernel if isinstance(kernel, str) else "the machine code does not agree with the model"
            if not isinstance(kernel, str):
                yield kernel
        if (gradient, reason) not in self._torch:
            self._torch[gradient, reason] = TorchKernel(graph, f"torch's operations, because {reason}")
        yield self._torch[gradient, reason]


def _record_again(graph: Graph, function: Callable[..., Sequence[Tensor]], builder: Algebra) -> Graph:
    return record(function, [x.value for x in graph.inputs], [x.level for x in graph.inputs], builder)


def _stored_elements(graph: Graph) -> int:
    """Views share the memory of their bases."""
    return sum(node.size for node in (*graph.inputs, *graph.nodes) if not getattr(node.op, "is_view", False))
