"""The checks in words."""

from collections import Counter

import numpy as np

from pyro_amortize.criteria import CRITERIA
from pyro_amortize.results.run import Run, quoted


def describe_checks(run: Run) -> str:
    """What `summary` prints below its table."""
    if run.many:
        return _describe_many(run)
    checks = run.checks
    figures = {name: values[0] for name, values in checks.items() if values.dtype.kind == "f"}
    listed = ", ".join(f"{name} {value:.4g}" for name, value in figures.items() if not np.isnan(value))
    proposal = f"; proposal: {checks['proposal'][0]}" if "proposal" in checks else ""
    beyond = "" if checks["in_range"][0] else "; sizes or covariates lie outside the trained ranges"
    verdict = f"Verdict: {checks['verdict'][0]} (method: {checks['method'][0]}{proposal}; {listed}{beyond})."
    if checks["verdict"][0] == "pass" and checks["outlier_p"][0] < CRITERIA.min_outlier_p:
        verdict += " The draws follow the model, but its simulations seldom look like these data."
    return f"{verdict} {checks['reason'][0]}".strip()


def _describe_many(run: Run) -> str:
    checks = run.checks
    answered = checks["verdict"] != "error"
    lines = [
        f"Verdicts of {len(run):,} data sets: {_tally(checks['verdict'])}.",
        f"Methods: {_tally(checks['method'][answered])}. Least ess: {np.fmin.reduce(checks['ess']):.0f}.",
    ]
    if "proposal" in checks:
        share = np.mean(np.char.startswith(checks["proposal"][answered].astype(str), "guide"))
        lines.append(f"Amortized: {share:.0%} of the answers came from a trained guide.")
    for caveat, count in Counter(checks["reason"][checks["verdict"] == "unchecked"].tolist()).items():
        lines += [f"Unchecked ({count:,}): {caveat}"] if caveat else []
    for title, verdict in (("Failed", "fail"), ("Skipped for bad data", "error")):
        if len(found := np.flatnonzero(checks["verdict"] == verdict)):
            lines.append(f"{title}: {run.listed(found)}.")
    outlier_p, limit = checks["outlier_p"], CRITERIA.suspect_outlier_p
    if count := int((outlier_p < limit).sum()):
        by_chance = limit * np.isfinite(outlier_p).sum()
        lines.append(
            f"Atypical of the model (outlier_p < {limit}; chance alone gives {by_chance:,.1f}): "
            f"{run.listed(outlier_p.argsort(kind='stable')[:count])}."
        )
    if untested := int(np.isnan(outlier_p[answered]).sum()):
        lines.append(f"Not tested for atypical data, which takes a trained guide: {untested:,}.")
    return "\n".join([*lines, "table() has a row for each data set and parameter."])


def describe_failure(run: Run) -> str:
    """The warning for the data sets that failed or were skipped, or "" if there are none."""
    verdicts, reasons = run.checks["verdict"], run.checks["reason"]
    if not run.many:
        cause = reasons[0] or describe_checks(run)
        return f"The posterior failed its checks, so do not trust its draws. {cause}" * (
            verdicts[0] == "fail"
        )
    lines = []
    for verdict, fate, advice in (
        ("fail", "failed their checks", "Do not trust their draws."),
        ("error", "were skipped", "Their draws are NaN."),
    ):
        if len(found := np.flatnonzero(verdicts == verdict)):
            lines.append(f"{len(found):,} of {len(run):,} data sets {fate}: {run.listed(found)}. {advice}")
            lines += [f"  {quoted(run.label(i))}: {reasons[i]}" for i in found[:3] if reasons[i]]
            lines += ['  diagnostics()["reason"] has the other reasons.'] * (len(found) > 3)
    return "\n".join(lines)


def _tally(values: np.ndarray) -> str:
    return ", ".join(f"{count:,} {key}" for key, count in Counter(values.tolist()).most_common())
