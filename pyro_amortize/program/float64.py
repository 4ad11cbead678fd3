"""A program's twin in float64, which measures its rounding, and answers where that matters."""

import copy
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import constraints

from pyro_amortize.program import supports
from pyro_amortize.program.arithmetic import Float64
from pyro_amortize.program.batching import Batching
from pyro_amortize.program.execution import Kind, Values, is_library
from pyro_amortize.program.layout import Datasets, Layout, Site
from pyro_amortize.program.program import Program

MAX_ROUNDING = 0.02  # of a draw, in posterior sds, for it to be returned in float32


class Float64Program(Program):
    """The same model with the same coordinates `z`, and exact tails. It takes no further experiments.

    Distributions that the model scores itself, for a factor or inside a class of its own, are validated too.
    """

    def __init__(self, written: Program) -> None:
        self.written, self.has_data = written, written.has_data
        self.model = copy.copy(written.model)
        self.model.arithmetic = Float64
        visits = written.probe.visits.values()
        scores_itself = any(visit.kind is Kind.FACTOR or not is_library(visit.base) for visit in visits)
        self.model.validates = scores_itself and written.passes_validation
        # A bound that was read once would keep its rounding.
        sites = written.example.layout.latent.items()
        bounded = [name for name, site in sites if site.support is not constraints.real]
        dynamic = list(dict.fromkeys([*bounded, *written.structure.dynamic_support]))
        self.probe = copy.copy(written.probe)
        self.probe.instance = replace(self.probe.instance, model=self.model)
        self.probe.note(dynamic_support=dynamic)
        self.structure, self.example = self.probe.structure, widened(written.example)

    @cached_property
    def evaluation(self) -> Batching:
        return self._own(self.written.evaluation)

    @cached_property
    def simulation(self) -> Batching:
        return self._own(self.written.simulation)

    @cached_property
    def prior(self) -> Batching:
        return self._own(self.written.prior)

    def _own(self, batching: Batching) -> Batching:
        return replace(batching, model=self.model, structure=self.structure)


def widened(data: Datasets) -> Datasets:
    """The same data sets, with latents in float64."""
    padding = data.padding and replace(
        data.padding, layouts={length: _widened(layout) for length, layout in data.padding.layouts.items()}
    )
    return replace(data, layout=_widened(data.layout), padding=padding)


def _widened(layout: Layout) -> Layout:
    wide = copy.copy(layout)
    wide.latent = {
        name: replace(site, dtype=torch.float64) if site.dtype.is_floating_point else site
        for name, site in layout.latent.items()
    }
    wide.sites, wide.dtype = layout.sites | wide.latent, torch.float64
    return wide


def narrowed(values: Values, layout: Layout) -> Values:
    """Draws (data sets, draws, *site), each site in its dtype in `layout` if that can hold them."""
    return {
        name: value.to(site.dtype) if _can_hold(site := layout.sites[name], value) else value
        for name, value in values.items()
    }


def _can_hold(site: Site, value: Tensor) -> bool:
    cast = value.to(site.dtype)
    if not value.is_floating_point() or site.support.is_discrete:
        return bool(((cast == value) | value.isnan()).all())
    spread = (value - value.mean(1, keepdim=True)).square().mean(1, keepdim=True).sqrt()
    is_lost = ((cast - value).abs() > MAX_ROUNDING * spread) & (value.shape[1] > 1)
    if site.support is not constraints.real:
        is_lost |= (value != 0) & (value.abs() < torch.finfo(site.dtype).tiny)
    for end in supports.bounds(site.support):
        if isinstance(end, int | float):
            is_lost |= (cast == end) & (value != end)
    return not is_lost.any()
