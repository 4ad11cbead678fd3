"""Stan's NUTS on the workloads in `stan/`, run by stanli, which needs no compiler.

A program's data are N, the length of the model's last argument, and then the model's arguments in order. An
`int<lower=1>` is an index, which Stan counts from 1. A name that Stan reserves ends in an underscore.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import stanli

PROGRAMS = Path(__file__).with_name("stan")


def sampler(name: str) -> Callable[..., dict[str, np.ndarray]]:
    """A function from the model's arguments and a seed to the draws of one chain of 1,000 + 1,000 steps."""
    code = (PROGRAMS / f"{name}.stan").read_text()
    mir = stanli.stan_to_mir(code)

    def fit(arguments, seed):
        draws = stanli.Model(mir=mir, data=stan_data(code, arguments)).sample(
            chains=1, seed=seed + 1, refresh=0
        )
        return {site.rstrip("_"): np.asarray(draws[site]) for site in declared(code, "parameters")}

    return fit


def stan_data(code: str, arguments: Sequence[np.ndarray]) -> dict[str, Any]:
    data, values = {}, (np.array(len(arguments[-1])), *arguments)
    for (name, kind), value in zip(declared(code, "data").items(), values, strict=True):
        data[name] = (value.astype(int) + ("<lower=1>" in kind) if "int" in kind else value).tolist()
    return data


def declared(code: str, block: str) -> dict[str, str]:
    """The type of each variable of a block, by name."""
    body = re.search(rf"^{block} \{{(.*?)^\}}", code, re.DOTALL | re.MULTILINE)[1]
    return {name: kind for kind, name in re.findall(r"(.+) (\w+);", body)}
