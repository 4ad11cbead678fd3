"""How the examples read a CSV file, with any usual separator and any letter case in its header."""

import csv

import numpy as np
import pandas as pd


def read_text(path, columns):
    """These columns as text, so that the names 007 and NA stay as they are. An empty cell is NaN."""
    try:
        text = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", dtype=str, na_filter=False)
    except csv.Error as error:
        raise ValueError(f"its first line must name {', '.join(columns)}: {error}") from None
    text = text.rename(columns=lambda name: name.strip().lower()).fillna("").map(str.strip)
    if any(list(text).count(name) != 1 for name in columns):
        raise ValueError(f"its first line must name {', '.join(columns)} once each, but has {list(text)}")
    text = text.loc[(text != "").any(axis=1), columns]
    if text.empty:
        raise ValueError("it has no rows")
    return text.mask(text == "")


def read_table(path, label, numbers):
    """A column of labels, and columns of numbers."""
    table = read_text(path, [label, *numbers])
    for name in numbers:
        values = pd.to_numeric(table[name], errors="coerce")
        if len(bad := table[name][~np.isfinite(values)].dropna()):
            raise ValueError(f"the {name} {bad.iloc[0]!r} is not a number written like -1.5")
        table[name] = values
    return table


def complete_rows(table):
    if count := table.isna().any(axis=1).sum():
        print(f"Left out {count} of {len(table)} rows, which have an empty cell.")
    return table.dropna()
