"""How the examples read a CSV file, with any usual separator and any letter case in its header."""

import csv

import numpy as np
import pandas as pd


def add_options(parser):
    """pandas' own options, for a file that needs them."""
    parser.add_argument("--decimal", default=".", help="the decimal mark, such as ','")
    parser.add_argument("--skiprows", type=int, default=0, help="lines above the header, such as a title")
    parser.add_argument("--sep", help="the separator, if pandas does not find it")
    parser.add_argument("--encoding", default="utf-8-sig")


def given(options):
    """Those options, as keywords for the readers."""
    return {name: getattr(options, name) for name in ("decimal", "skiprows", "sep", "encoding")}


def read_columns(path, texts, numbers=(), **options):
    """`texts` stay as written, so that 007 and NA can be names. `options` are those of `pd.read_csv`."""
    options = {"sep": None, "encoding": "utf-8-sig", "engine": "python", "skipinitialspace": True} | options
    wanted = [*texts, *numbers]
    try:
        header = [str(name).strip().lower() for name in pd.read_csv(path, nrows=0, **options)]
    except csv.Error as error:
        raise ValueError(f"its first line must name {', '.join(wanted)}: {error}") from None
    if any(header.count(name) != 1 for name in wanted):
        raise ValueError(
            f"its first line must name {', '.join(wanted)} once each, but has {header}. "
            "For lines above the header, pass --skiprows"
        )
    as_text = pd.read_csv(path, dtype=str, na_filter=False, **options).set_axis(header, axis=1)
    as_text = as_text.fillna("").map(str.strip)
    table = pd.read_csv(path, **options).set_axis(header, axis=1).assign(**as_text[texts].replace("", np.nan))
    table = table.loc[(as_text != "").any(axis=1), wanted]
    if table.empty:
        raise ValueError("it has no rows")
    return table


def read_table(path, label, numbers, **options):
    """A column of labels, and columns of numbers, in which NA, NaN and an empty cell are missing values."""
    table = read_columns(path, [label], numbers, **options)
    for name in numbers:
        values = pd.to_numeric(table[name], errors="coerce")
        if len(bad := table[name][~np.isfinite(values)].dropna()):
            raise ValueError(
                f"the {name} {str(bad.iloc[0])!r} is not a number. For a decimal comma, pass --decimal ,"
            )
        table[name] = values
    return table


def complete_rows(table):
    if count := table.isna().any(axis=1).sum():
        print(f"Left out {count} of {len(table)} rows, which have a missing value.")
    return table.dropna()
