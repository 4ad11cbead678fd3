"""Agreement between the processes of a distributed run. Alone, a process agrees with itself."""

import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed, nn


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def rank() -> int:
    return distributed.get_rank() if is_distributed() else 0


class Ranks:
    """The processes that train together. Each must make the same calls, in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.joined, self.rank = is_distributed(), rank()
        self.count = distributed.get_world_size() if self.joined else 1
        self.asked_to_stop = False

    def wrap(self, module: nn.Module) -> nn.Module:
        """Give every rank the first one's weights, and average gradients from now on."""
        if not self.joined:
            return module
        with torch.enable_grad():
            return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)

    def largest(self, *values: float) -> list[float]:
        """The maximum of each value over the ranks."""
        if not self.joined:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor.tolist()

    def concatenate(self, values: Tensor) -> Tensor:
        """Every rank's vector, end to end. Their lengths may differ."""
        if not self.joined:
            return values
        lengths = self.largest(*(len(values) * (rank == self.rank) for rank in range(self.count)))
        parts = [values.new_zeros(int(length), device=self.device) for length in lengths]
        parts[self.rank].copy_(values)
        whole = torch.cat(parts)
        distributed.all_reduce(whole)
        return whole.to(values.device)

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with the first rank's."""
        if self.joined:
            for tensor in tensors:
                distributed.broadcast(tensor, 0)

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Turn Ctrl-C into `asked_to_stop`, since a rank that left alone would hang the others."""
        if not self.joined:
            yield
            return
        previous = signal.signal(signal.SIGINT, lambda *_: setattr(self, "asked_to_stop", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)
