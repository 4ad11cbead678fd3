"""What a run keeps, as tables, messages, Zarr stores and ArviZ's containers.

No other package knows which line of ArviZ is installed.
"""

from pyro_amortize.results.building import build_result
from pyro_amortize.results.containers import read_group
from pyro_amortize.results.padding import stack_padded

__all__ = ["build_result", "read_group", "stack_padded"]
