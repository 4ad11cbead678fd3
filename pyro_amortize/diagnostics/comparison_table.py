"""What `compare` returns. It is a module of its own so that xarray is imported only when it is used."""

import pandas as pd
import xarray as xr

from pyro_amortize.diagnostics.reports import Report


class Comparison(xr.Dataset):
    """An `xarray.Dataset` that prints as a table. Reduced over its parameters, it prints as xarray's own."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(_Summary(self)) if self._is_whole() else super().__repr__()

    def _repr_html_(self) -> str:
        return _Summary(self)._repr_html_() if self._is_whole() else super()._repr_html_()

    def _is_whole(self) -> bool:
        figures = [self.get(name) for name in ("mean_gap", "sd_ratio")]
        return all(f is not None and "parameter" in f.dims and f.dtype.kind == "f" for f in figures)


class _Summary(Report):
    def __init__(self, comparison: xr.Dataset) -> None:
        figures = xr.Dataset({name: comparison[name] for name in ("mean_gap", "sd_ratio")})
        self.table = figures.to_dataframe(figures["mean_gap"].dims)[list(figures)].dropna(how="all")
        self._c2st = comparison.get("c2st")

    @property
    def sentence(self) -> str:
        gaps, ratios = self.table["mean_gap"].abs(), self.table["sd_ratio"]
        text = (
            f"The means differ by at most {gaps.max():.2f} sd, and the sds' ratios lie between "
            f"{ratios.min():.2f} and {ratios.max():.2f}."
        )
        if self._c2st is None:
            return text
        best = f"{'at most ' * self._c2st.ndim}{pd.Series(self._c2st.values.ravel()).max():.2f}"
        return f"{text} A classifier tells the draws apart with accuracy {best} (c2st; 0.5 is chance)."
