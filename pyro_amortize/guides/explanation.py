"""The text of `guide.explain()`."""

from pyro_amortize.guides.fitting import Trained
from pyro_amortize.guides.tables import Table
from pyro_amortize.program.program import Program
from pyro_amortize.program.structure import Structure
from pyro_amortize.simulation.variation import RULE

MOST_SITES = 30


def explain(family: str, program: Program | None, trained: Trained, networks: list[str] | None = None) -> str:
    sections = {} if program is None else _model_sections(program)
    sections |= {"Networks": networks or _networks(trained), "Training": _training(trained)}
    lines = [family]
    for title, entries in sections.items():
        lines += [title, *(f"  {entry}" for entry in entries)] if entries else []
    return "\n".join(lines)


def _model_sections(program: Program) -> dict[str, list[str]]:
    structure, sites = program.structure, []
    for name, site in program.example.layout.sites.items():
        support = "depends on other values" if name in structure.moving else str(site.support)
        plates = "".join(f", in plate '{plate}'" for plate in site.plates if plate)
        local = ", one for each group" if name in structure.local else ""
        sites.append(f"{name}: {site.kind}{local}, shape {tuple(site.shape)}, support {support}{plates}")
    if len(sites) > MOST_SITES:
        sites[MOST_SITES:] = [f"and {len(sites) - MOST_SITES} more"]
    call = program.example.call
    density = f"none, because {structure.no_density}" if structure.no_density else program.evaluation.method
    batching = [f"density: {density}"]
    if not structure.no_simulator:
        batching.insert(0, f"simulation: {program.simulation.method}")
    return {
        "Sites": sites,
        "Arguments": [f"{name}: {_role(structure, name)}" for name in [*call.arrays, *call.numbers]][
            :MOST_SITES
        ],
        "Symmetries": [
            f"{axis.name} ({', '.join([*dict.fromkeys([*axis.sites, *axis.arguments])][:8])}): "
            + axis.finding
            + (", in independent groups" if axis.name == structure.group_axis else "")
            for axis in structure.axes
        ],
        "Batching, verified against the plain model": batching,
    }


def _role(structure: Structure, name: str) -> str:
    roles = {
        "data": structure.data,
        "simulated step by step": structure.carried,
        "covariate": structure.covariates,
        "mask": structure.gaps,
        "size": [count for axis in structure.axes for count in axis.counts],
        "group index": [label for axis in structure.axes for label in axis.labels],
    }
    return ", ".join(role for role, names in roles.items() if name in names) or "not used"


def _networks(trained: Trained) -> list[str]:
    network, lines = trained.network, []
    encoder = network.encoder
    for index, table in enumerate(encoder.tables):
        if table.sources:
            module = dict(encoder.networks).get(str(index), encoder.own if index == encoder.main else None)
            reader = "an MLP" if module is None else type(module).__name__.removesuffix("Network")
            lines.append(
                f"{', '.join(source.name for source in table.sources[:8])}: {_form(table)}, read by {reader}"
            )
    blueprint = network.blueprint
    lines.append(f"estimator: {type(network.main.estimator).__name__} over {blueprint.global_size} values")
    if blueprint.local_size:
        lines.append(f"and one more, shared by all groups, over each group's {blueprint.local_size}")
    if blueprint.categorical:
        lines.append(f"of which {len(blueprint.categorical)} discrete, drawn from a categorical head")
    return [*lines, f"whitening: {trained.findings.whitening}"]


def _form(table: Table) -> str:
    forms = {"vector": "a vector", "groups": "a set of groups", "members": "a set within each group"}
    return forms.get(table.form, f"a {table.form} along '{table.axis}'")


def _training(trained: Trained) -> list[str]:
    findings = trained.findings
    lines = [findings.training]
    if findings.simulations:
        lines.append(
            f"{findings.simulations:,} simulations, of which {findings.dropped:.1%} were invalid and dropped"
        )
    if findings.changed:
        lines.append(f"the model has changed since, at {findings.changed}")
    if findings.varied:
        lines.append(f"{', '.join(findings.varied)} varied from the example: {RULE}")
    for name, (least, most) in trained.coverage.lengths.items():
        lines.append(f"length of {name}: {least}" + (f" to {most}" if most > least else ""))
    if findings.efficiency is not None:
        lines.append(
            f"on held-out draws: median importance efficiency {findings.efficiency:.0%}; "
            f"the true parameters were missed in {findings.missed:.1%}"
        )
    return lines + ["stopped by Ctrl-C, with the best weights so far"] * findings.interrupted
