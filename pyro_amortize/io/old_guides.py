"""Rewriting a guide's file of an earlier version as one of the present version.

Version 1 left many sizes to that release's defaults. They are frozen here, and must never be tuned.
"""

import re
from typing import Any

from torch import Tensor

Json = dict[str, Any]

RENAMED_CLASSES = {
    "PosteriorMethod": "PosteriorOptions",
    "CompositionalMethod": "ComposedOptions",
    "EnsembleMethod": "EnsembleOptions",
}
RENAMED_FIELDS = {
    "moving": "dynamic_support",
    "gaps": "mask_arguments",
    "carried": "autoregressive_args",
}  # of a `Structure`
RENAMED_TENSORS = {
    ".skip.": ".preconditioner.",
    ".reader.": ".context_network.",
    ".locals.factor.": ".local.",
}


def upgraded_guide(
    tensors: dict[str, Tensor], metadata: Json, version: int
) -> tuple[dict[str, Tensor], Json]:
    """The tensors and the metadata as the present version has them."""
    if version == 1:
        tensors, metadata = _from_version_1(tensors, metadata)
    if version < 4:
        metadata = metadata | {"config": _renamed_classes(metadata["method"])}
        metadata["structure"] = _structure(metadata["structure"])
    return tensors, metadata


def _renamed_classes(encoded: Any) -> Any:
    if isinstance(encoded, list):
        return [_renamed_classes(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    return {
        key: RENAMED_CLASSES.get(item, item) if key == "class" else _renamed_classes(item)
        for key, item in encoded.items()
    }


def _structure(old: Json) -> Json:
    basis = "nothing" if old.get("no_density") else "density"  # version 1 kept none
    fields = {RENAMED_FIELDS.get(name, name): value for name, value in old.items()}
    return fields | {"axes": [{"basis": basis} | axis for axis in old["axes"]]}


def _has_own_module(metadata: Json) -> bool:
    return metadata.get("summary") == "own module"


def _from_version_1(tensors: dict[str, Tensor], old: Json) -> tuple[dict[str, Tensor], Json]:
    """The tensors under their new names, and the new metadata."""
    new = {name: old[name] for name in ("family", "observed", "structure", "fingerprint", "history")}
    new |= _compositional(old) if "compose" in old else _posterior(old)
    new["has_own_module"] = _has_own_module(old)
    is_laplace = new["amortizer"]["class"] == "LaplaceConfig"
    new["report"] = _report(old["findings"], old.get("coverage", {}).get("of_data", False))

    def renamed(name: str) -> str:
        if ".encoder.own." not in name:
            for before, after in RENAMED_TENSORS.items():
                name = name.replace(before, after)
        name = re.sub(r"^network\.corrector\.", "amortizer.", name)
        return re.sub(r"^network\.", "amortizer.base." if is_laplace else "amortizer.", name)

    return {renamed(name): value for name, value in tensors.items()}, new


def _config(name: str, /, **fields: Any) -> Json:
    return {"class": name, "fields": fields}


def _tables(tables: list[Json]) -> list[Json]:
    return [
        _config(
            "Table",
            variables=[_config("Variable", **source) for source in table["sources"]],
            **{name: value for name, value in table.items() if name != "sources"},
        )
        for table in tables
    ]


def _posterior(old: Json) -> Json:
    plan, options = old["blueprint"], old["options"]
    tables, widths, budget, counts = (
        _tables(plan["tables"]),
        plan["widths"],
        plan["budget"],
        plan["categorical"],
    )
    summary = old["summary"] if isinstance(old["summary"], dict) else None
    networks = _networks(plan["tables"], summary, _has_own_module(old))
    size = max(plan["global_size"] - len(counts), 1)
    is_pretrained = budget is not None and not (plan["summary_width"] or counts or plan["local_size"])
    kind = "PretrainedFactor" if is_pretrained else "WhitenedFactor"
    features = widths["features"] + len(counts) + sum(counts.values())
    sizes = features, plan["summary_width"], size, max(96, min(2 * size, 256))
    main, local = (
        _factor(kind if plan.get("framed", True) else "UnwhitenedFactor", *sizes, options, budget),
        None,
    )
    if plan["local_size"]:
        known = widths["group_features"] + plan["global_size"] + _columns(plan["tables"][0])
        members = sum(16 for table in plan["tables"] if table["form"] == "members")
        local = _factor("WhitenedFactor", known, members, plan["local_size"], 48, options, budget)
    amortizer = _config(
        "PosteriorConfig",
        encoder=_config(
            "EncoderConfig",
            tables=tables,
            widths=widths,
            networks=networks,
            has_own_module=_has_own_module(old),
        ),
        shapes=plan["shapes"],
        global_size=plan["global_size"],
        main=main,
        local=local,
        categorical=counts,
        categorical_width=96,
    )
    if plan["corrected"]:
        size = plan["local_size"] or size
        amortizer = _config(
            "LaplaceConfig",
            base=amortizer,
            estimator=_estimator(options, size, None),
            reads_correlations=size <= 12,
            newton_steps=2 if local else 3,
        )
    return {
        "method": _config("PosteriorMethod", estimator=options, summary=summary, gradients=old["gradients"]),
        "amortizer": amortizer,
        "coverage": _config("CoverageConfig", tables=tables, reference=1000, **old["coverage"]),
    }


def _compositional(old: Json) -> Json:
    sizes, tables, local = old["sizes"], _tables(old["tables"]), None
    if size := sizes["local_size"]:
        fields = {"spline_layers": 1 if size == 1 else None, "affine_layers": None, "width": 32, "bins": None}
        known = sizes["columns"] + sizes["global_size"]
        local = _factor("WhitenedFactor", known, 0, size, 32, _config("FlowOptions", **fields), None)
    shape = {"width": sizes["width"], "blocks": sizes["blocks"]}
    return {
        "method": _config("CompositionalMethod", plate=old["compose"], **shape),
        "amortizer": _config(
            "CompositionalConfig",
            table=tables[1],
            columns=sizes["columns"],
            global_size=sizes["global_size"],
            rank=max(32, 4 * sizes["global_size"]),
            local=local,
            **shape,
        ),
        "coverage": _config(
            "CoverageConfig", tables=tables, lengths={}, features=1, of_data=False, reference=1000
        ),
    }


def _columns(vector: Json) -> int:
    """Of the table of vectors, in which masks have columns of their own."""
    has_flags = any(source["masked"] and not source["is_covariate"] for source in vector["sources"])
    total = 0
    for source in vector["sources"]:
        values = 1
        for length in source["shape"]:
            values *= length
        total += values * (source["classes"] + (has_flags and source["masked"]))
    return total


def _networks(tables: list[Json], summary: Json | None, has_own: bool) -> Json:
    main = next((i for i, table in enumerate(tables) if table["form"] in ("set", "series", "groups")), 0)
    networks = {}
    for index, table in enumerate(tables):
        if table["form"] == "vector" or (index == main and has_own):
            continue
        if table["form"] == "series":
            name, sizes = "CNN", (16, 3, 16) if table["flat_rows"] else (32, 4, 32)
        else:
            name, sizes = "DeepSet", (32, 2, 16) if table["form"] == "members" else (48, 2, 32)
        default = _config(name, width=sizes[0], depth=sizes[1], out_features=sizes[2])
        networks[str(index)] = summary if index == main and summary else default
    return networks


def _factor(
    kind: str, features: int, summary: int, size: int, width: int, options: Json, budget: int | None
) -> Json:
    selects = features > 32 and budget is not None and budget < 5000 * features
    return _config(
        "FactorConfig",
        kind=kind,
        features=features,
        summary=summary,
        size=size,
        width=width,
        estimator=_estimator(options, size, budget),
        preconditioner="selecting" if selects else "linear",
        is_full=size <= 48,
    )


def _estimator(options: Json, size: int, budget: int | None) -> Json:
    name, fields = options["class"], options["fields"]
    if name == "FlowOptions":
        splines, affines, width, bins = (2, 2, 32, 6) if budget is None else (4, 2, 48, 8)
        affines = max(affines, 2 * (size - 1).bit_length() - splines)
        width = max(width, min(4 * size, 256))
        defaults = {"spline_layers": splines, "affine_layers": affines, "width": width, "bins": bins}
    else:
        steps = {"ScoreOptions": 32, "ConsistencyOptions": 4}.get(
            name, 64 if fields.get("solver") == "euler" else 16
        )
        width = max(96 if (budget or 0) >= 50_000 else 64, min(4 * size, 512))
        defaults = {"steps": steps, "width": width, "blocks": 3}
    return _config(name, **defaults | {key: value for key, value in fields.items() if value is not None})


def _report(findings: Json, of_data: bool) -> Json:
    text, words = findings["training"], findings["whitening"]
    source = (
        "density"
        if of_data
        else "stored"
        if "stored" in text
        else "prior"
        if findings["from_prior"]
        else "focused"
    )
    whitening = (
        "gradients" if words.startswith("a Gaussian") else "none" if words.startswith("none") else "moments"
    )
    gains = {}
    if found := re.search(r"([-+]?[\d.]+) nats on (the hardest)?", words):
        sign = -1 if "than none" in words else 1
        gains["none" if found[2] else "gradients"] = sign * float(found[1])
    kept = ("varied", "simulations", "dropped", "efficiency", "missed", "interrupted")
    report = {"source": source, "source_detail": text, "whitening": whitening, "gains": gains}
    return report | {name: findings[name] for name in kept} | {"stale": findings.get("changed", [])}
