"""The one analysis of a model: the experiments, in order, that find its `Structure`."""

import torch

from pyro_amortize.errors import UnsupportedModelError
from pyro_amortize.program import obstacles, roles
from pyro_amortize.program.arithmetic import Float64
from pyro_amortize.program.calls import Call
from pyro_amortize.program.execution import Instance
from pyro_amortize.program.layout import Layout
from pyro_amortize.program.model import Model
from pyro_amortize.program.probing import Probe
from pyro_amortize.program.simulated import Simulated
from pyro_amortize.program.structure import Structure
from pyro_amortize.program.symmetry import Symmetries


def analyse(model: Model, call: Call, structure: Structure, is_known: bool, for_inference: bool) -> Probe:
    """A probe of the model on this call, whose structure is complete.

    Args:
        structure: If it `is_known` it is trusted. Otherwise it holds only the sites that the user declared.
        for_inference: Whether to refuse a model with no latents or no data.
    """
    try:
        probe = Probe(Instance(model, structure, call))
    except torch.linalg.LinAlgError:  # in every run, as for a large kernel matrix with little jitter
        model.arithmetic = Float64
        probe = Probe(Instance(model, structure, call))
    if for_inference:
        roles.require_latents_and_data(probe)
    if is_known:
        probe.choose_points()
        return probe
    probe.may_simulate = True
    sites = {name: visit.base for name, visit in probe.visits.items() if isinstance(visit.base, Simulated)}
    probe.note(simulated={name: site.dims for name, site in sites.items()})
    roles.find_derived(probe)
    probe.choose_points()
    roles.find_density(probe)
    if probe.structure.no_density:
        probe.generators = model.generators(call)
    roles.find_latents(probe)
    layout = Layout(probe.visits, call, probe.structure)
    feeds = roles.find_arguments(probe, layout)
    obstacles.find_simulator(probe, layout, feeds)
    if all(site.can_simulate for site in sites.values()):
        _require_density_or_simulator(probe.structure)
    Symmetries(probe, layout, feeds).find()
    counts = {name for axis in probe.structure.axes for name in axis.counts}
    covariates = [name for name in probe.structure.covariates if name not in counts]
    probe.note(covariates=covariates, declared=list(probe.observed))  # later calls may leave their data out
    probe.may_simulate = False
    return probe


def _require_density_or_simulator(structure: Structure) -> None:
    if structure.no_density and (obstacle := structure.no_simulator or structure.no_prior_draws):
        raise UnsupportedModelError(
            f"The model can be neither simulated ({obstacle}) nor evaluated ({structure.no_density}). "
            "Change it so that one of the two is possible."
        )
