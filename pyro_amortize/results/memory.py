"""Refusing a run whose draws could not be held."""

from collections.abc import Iterable

import psutil

from pyro_amortize.program.layout import Site

MEMORY_SHARE = 0.5


def require_memory(drawn: Iterable[tuple[int, dict[str, Site]]], num_draws: int) -> None:
    """`drawn` has, for each batch, its number of data sets and the sites that are drawn."""
    each = sum(
        count * site.shape.numel() * site.dtype.itemsize for count, sites in drawn for site in sites.values()
    )
    needed, limit = each * num_draws, MEMORY_SHARE * psutil.virtual_memory().total
    if needed > limit:
        raise ValueError(
            f"The draws would take {needed / 1e9:,.1f} GB of memory, and the limit is half of this "
            f"machine's, {limit / 1e9:,.1f} GB. Ask for fewer draws, or run fewer data sets at a time."
        )
