"""The summary networks that the user asked for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from pyro_amortize.summaries import Summary

SummaryChoice = Summary | nn.Module | Mapping[str, Summary | nn.Module] | None


class SiteModules(nn.ModuleList):
    """The user's own modules, one for each site in `names`."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.names = sorted(modules)
        super().__init__(modules[name] for name in self.names)


@dataclass(frozen=True)
class Readers:
    """A `summary=` in two parts: sizes, which a file can hold, and the user's own module or `SiteModules`."""

    built_in: Summary | dict[str, Summary] | None = None
    own: nn.Module | None = None

    @classmethod
    def of(cls, summary: Any) -> "Readers":
        """From the user's argument, which is checked."""
        for each in (
            summary.values() if isinstance(summary, Mapping) else () if summary is None else [summary]
        ):
            if not isinstance(each, Summary | nn.Module):
                raise TypeError(
                    "summary must be a network from pa.summaries, an nn.Module, or {site: either}, "
                    f"not {each!r}."
                )
        if not isinstance(summary, Mapping):
            return cls(None, summary) if isinstance(summary, nn.Module) else cls(summary)
        modules = {name: each for name, each in summary.items() if isinstance(each, nn.Module)}
        sizes = {name: each for name, each in summary.items() if name not in modules}
        return cls(sizes or None, SiteModules(modules) if modules else None)

    @property
    def by_site(self) -> dict[str, Summary]:
        """The built-in networks that were given for a site."""
        return self.built_in if isinstance(self.built_in, dict) else {}

    @property
    def own_sites(self) -> list[str]:
        return self.own.names if isinstance(self.own, SiteModules) else []


DEFAULT_READERS = Readers()
