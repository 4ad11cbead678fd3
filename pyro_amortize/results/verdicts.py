"""The checks in words."""

from collections import Counter

import numpy as np


def describe_checks(checks: dict[str, np.ndarray]) -> str:
    if len(checks["verdict"]) > 1:
        tallies = (Counter(checks[name].tolist()) for name in ("verdict", "method"))
        verdicts, methods = (", ".join(f"{count} {key}" for key, count in tally.items()) for tally in tallies)
        return f"Verdicts: {verdicts}. Methods: {methods}. Least ess: {np.min(checks['ess']):.0f}."
    figures = {name: values[0] for name, values in checks.items() if values.dtype.kind == "f"}
    listed = ", ".join(f"{name} {value:.4g}" for name, value in figures.items() if not np.isnan(value))
    beyond = "" if checks["in_range"][0] else "; sizes or covariates lie outside the trained ranges"
    return f"Verdict: {checks['verdict'][0]} (method: {checks['method'][0]}; {listed}{beyond})."


def describe_failure(checks: dict[str, np.ndarray], failed: np.ndarray, many: bool) -> str:
    advice = (
        "Do not trust these draws. Keep refine=True and check=True, train on data like these, or use NUTS."
    )
    if not many:
        return f"The posterior failed its checks. {describe_checks(checks)} {advice}"
    listed = ", ".join(map(str, failed[:10])) + (", ..." if len(failed) > 10 else "")
    return f"{len(failed)} of {len(checks['verdict'])} data sets failed their checks: {listed}. {advice}"
