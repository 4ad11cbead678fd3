"""The text of `guide.explain()`."""

from dataclasses import replace
from typing import Any

from pyro_amortize.guides.amortizer import FitReport, Trained
from pyro_amortize.program.program import Program
from pyro_amortize.program.structure import Structure
from pyro_amortize.simulation.variation import RULE

MAX_SITES = 30
WHITENINGS = {
    "moments": "the data's moments",
    "gradients": "a normal fit to the density's gradients",
    "emulator": "a normal fit to an emulator of the simulator",
    "none": "none",
}
TRIED = {
    "gradients": "whitening by gradients: {:+.2f} nats over the moments",
    "emulator": "whitening by an emulator: {:+.2f} nats over the moments",
    "none": "no whitening: {:+.2f} nats over the moments",
    "surrogate": "more training, on a learned surrogate of the simulator: {:+.2f} nats",
}


def explain(title: str, program: Program | None, trained: Trained[Any]) -> str:
    sections = {} if program is None else _model_sections(program)
    sections |= {"Networks": trained.amortizer.describe(), "Training": _training(trained)}
    lines = [title]
    for heading, entries in sections.items():
        lines += [heading, *(f"  {entry}" for entry in entries)] if entries else []
    return "\n".join(lines)


def _model_sections(program: Program) -> dict[str, list[str]]:
    structure, sites = program.structure, []
    for name, site in program.example.layout.sites.items():
        support = "depends on other values" if name in structure.dynamic_support else str(site.support)
        plates = "".join(f", in plate '{plate}'" for plate in site.plates if plate)
        local = ", one for each group" if name in structure.local else ""
        sites.append(f"{name}: {site.kind}{local}, shape {tuple(site.shape)}, support {support}{plates}")
    if len(sites) > MAX_SITES:
        sites[MAX_SITES:] = [f"and {len(sites) - MAX_SITES} more"]
    call = program.example.call
    density = f"none, because {structure.no_density}" if structure.no_density else program.evaluation.method
    batching = [f"density: {density}"]
    if not structure.no_simulator:
        batching.insert(0, f"simulation: {program.simulation.method}")
    return {
        "Sites": sites,
        "Arguments": [f"{name}: {_role(structure, name)}" for name in [*call.arrays, *call.numbers]][
            :MAX_SITES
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
        "simulated step by step": structure.autoregressive_args,
        "covariate": structure.covariates,
        "mask": structure.mask_arguments,
        "size": [count for axis in structure.axes for count in axis.counts],
        "group index": [label for axis in structure.axes for label in axis.labels],
    }
    return ", ".join(role for role, names in roles.items() if name in names) or "not used"


def _training(trained: Trained[Any]) -> list[str]:
    report = trained.report
    lines = [report.source_detail, *report.rounds]
    if report.simulations:
        lines.append(
            f"{report.simulations:,} simulations, of which {report.dropped:.1%} were invalid and dropped"
        )
    if report.extra_simulations:
        lines.append(
            f"{report.extra_simulations:,} more simulations, to read the model and to notice later edits"
        )
    lines += [report.mismatch] * bool(report.mismatch)
    if report.varied:
        lines.append(f"{', '.join(report.varied)} varied from the example: {RULE}")
    for name, (least, most) in trained.coverage.lengths.items():
        lines.append(f"length of {name}: {least}" + (f" to {most}" if most > least else ""))
    for index, own in enumerate(report.members or [{}], 1):
        findings = _findings(replace(report, **own), any(True for _ in trained.amortizer.parameters()))
        lines += [f"member {index}: " * bool(own) + line for line in findings]
    lines += [f"ended early: {report.ended_early}"] * bool(report.ended_early)
    return lines + ["stopped by Ctrl-C, with the best weights so far"] * report.interrupted


def _findings(report: FitReport, has_network: bool) -> list[str]:
    lines = [f"whitening: {WHITENINGS[report.whitening]}"] * has_network
    for name, gain in report.gains.items():
        lines.append(f"{TRIED[name].format(gain)}, on held-out simulations")
    if report.efficiency is not None:
        lines.append(
            f"on held-out simulations: median importance efficiency {report.efficiency:.0%}; "
            f"the true values were missed in {report.missed:.1%}"
        )
    if found := report.calibration:
        lines.append(
            f"calibration on {found['count']} held-out simulations: 90% intervals hold "
            f"{found['coverage']:.0%} of the true values, at worst ('{found['site']}')"
            + ", so it is OVERCONFIDENT"
            * found["is_overconfident"]
        )
    if report.keeps_modes is not None:
        outcome = (
            "no mass that it lacks"
            if report.keeps_modes
            else "mass that it lacks, so each data set is searched"
        )
        lines.append(f"a search of held-out posteriors found {outcome}")
    return lines
