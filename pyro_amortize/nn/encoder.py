"""From data sets to the inputs of the conditional densities: fixed features, and learned summaries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pyro_amortize.configs import Config
from pyro_amortize.nn import features
from pyro_amortize.nn.planning import choose_networks, main_table
from pyro_amortize.nn.readers import DEFAULT_READERS, Readers, SiteModules
from pyro_amortize.nn.tables import Rows, Table, extract
from pyro_amortize.program.layout import Datasets, join
from pyro_amortize.summaries import Summary
from pyro_amortize.summaries.layers import Scaler, squash
from pyro_amortize.summaries.moments import group_moments, table_moments

Inputs = dict[str, Tensor]  # every tensor has one leading row for each data set


FITTED_ELEMENTS, MIN_FITTED = 2**22, 500  # of the data, and the least data sets, that set the scalings


@dataclass(frozen=True)
class EncoderConfig(Config):
    """The sizes of an `Encoder`.

    Attributes:
        tables: How the data are laid out.
        widths: Those of the tensors that `Encoder.prepare` gives.
        networks: The summary network of each table that has one, by the table's index.
        has_own_module: Whether the user's own modules read anything: the `own_sites`, or else the main table.
        own_sites: Those that the user's modules get whole, in their own shapes.
    """

    tables: list[Table]
    widths: dict[str, int]
    networks: dict[str, Summary]
    has_own_module: bool = False
    own_sites: list[str] = field(default_factory=list)


class Encoder(nn.Module):
    """Turns data sets into vectors. `prepare` computes fixed features once; `forward` runs the networks."""

    def __init__(self, config: EncoderConfig, own: nn.Module | None = None) -> None:
        super().__init__()
        self.config, self.tables, self.main = config, config.tables, main_table(config.tables)
        self.columns = nn.ModuleList(Scaler(table.columns) for table in self.tables)
        self.sites = nn.ModuleList(Scaler(1) for _ in config.own_sites)
        self.features = Scaler(config.widths.get("features", 0))
        self.group_features = Scaler(config.widths.get("group_features", 0))
        self.networks, self.own, self.member_width = nn.ModuleDict(), own, 0
        # Members come first, since their summaries widen the rows of their groups.
        for index in sorted(config.networks, key=lambda index: self.tables[int(index)].form != "members"):
            form = self.tables[int(index)].form
            columns = config.widths[f"rows{index}"] + self.member_width * (form == "groups")
            self.networks[index] = network = config.networks[index].build(columns)
            self.member_width += network.out_features * (form == "members")

    @classmethod
    def fitted(
        cls, tables: list[Table], train_set: Sequence[Datasets], readers: Readers = DEFAULT_READERS
    ) -> "Encoder":
        """An encoder whose scalings are those of the training set."""
        elements, count = sum(len(data) * data.elements for data in train_set), sum(map(len, train_set))
        share = max(FITTED_ELEMENTS / elements, MIN_FITTED / count)
        train_set = [data[: math.ceil(share * len(data))] for data in train_set]
        extracted = [[extract(table, data) for table in tables] for data in train_set]
        device, own, own_sites = extracted[0][0].values.device, readers.own, readers.own_sites
        if own is not None and not own_sites and (main := tables[main_table(tables)]).form == "image":
            own_sites = [main.data[0].name]
        tables = [features.fitted(table, [rows[i] for rows in extracted]) for i, table in enumerate(tables)]
        draft = cls(EncoderConfig(tables, {}, {})).to(device)
        for index, scaler in enumerate(draft.columns):
            scaler.fit(torch.cat([rows[index].values[rows[index].present] for rows in extracted]))  # type: ignore[operator]
        unscaled = [draft._unscaled(rows) for rows in extracted]
        widths = {name: value.shape[-1] for name, value in unscaled[0].items() if value.is_floating_point()}
        networks = choose_networks(tables, readers, own_sites)
        encoder = cls(EncoderConfig(tables, widths, networks, own is not None, own_sites), own)
        encoder.to(device).columns = draft.columns
        for name in {"features", "group_features"} & set(widths):
            getattr(encoder, name).fit(join([{"": part[name].flatten(0, -2)} for part in unscaled])[""])
        for name, scaler in zip(own_sites, encoder.sites, strict=True):
            scaler.fit(torch.cat([_whole_site(data, name).reshape(-1, 1) for data in train_set]))  # type: ignore[operator]
        return encoder

    def prepare(self, data: Datasets) -> Inputs:
        inputs = self.prepare_rows(self.extract(data))
        for index, (name, scaler) in enumerate(zip(self.config.own_sites, self.sites, strict=True)):
            inputs[f"site{index}"] = squash(scaler(_whole_site(data, name)[..., None])[..., 0])
        return inputs

    def extract(self, data: Datasets) -> list[Rows]:
        return [extract(table, data) for table in self.tables]

    def prepare_rows(self, extracted: list[Rows]) -> Inputs:
        inputs = self._unscaled(extracted)
        inputs["features"] = self.features(inputs["features"])
        if "group_features" in inputs:
            inputs["group_features"] = self.group_features(inputs["group_features"])
        return inputs

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """The data sets' learned summaries (B, k), and their groups' (B, G, m) if they have groups."""
        members = None
        if "group_features" in inputs:
            groups = inputs["group_features"]
            pooled = [
                self.networks[str(i)].pool_groups(
                    inputs[f"rows{i}"], inputs[f"present{i}"], inputs[f"group{i}"], groups.shape[1]
                )  # type: ignore[operator]
                for i, table in enumerate(self.tables)
                if table.form == "members"
            ]
            members = torch.cat([groups[..., :0].float(), *pooled], -1)
        summaries = [inputs["features"][:, :0].float()]
        for index, table in enumerate(self.tables):
            if index == self.main and self.own is not None and not self.config.own_sites:
                summaries.append(_call_own(self.own, inputs["own"][:, 0] if index == 0 else inputs["own"]))
            elif str(index) in self.networks and table.form != "members":
                rows, present = inputs[f"rows{index}"], inputs[f"present{index}"]
                if table.form == "groups" and members is not None:
                    rows = torch.cat([rows, members], -1)
                if table.grid:
                    rows, present = rows.unflatten(1, table.grid), present.unflatten(1, table.grid)
                summaries.append(self.networks[str(index)](rows, present))
        for index, module in enumerate(self._site_modules.values()):
            summaries.append(_call_own(module, inputs[f"site{index}"]))
        return torch.cat(summaries, -1), members

    def describe(self) -> list[str]:
        """What reads each table, in words."""
        forms = {"vector": "a vector", "groups": "a set of groups", "members": "a set within each group"}
        lines = []
        for index, table in enumerate(self.tables):
            is_own = index == self.main and self.own is not None and not self.config.own_sites
            modules = [self._site_modules.get(variable.name) for variable in table.data]
            modules.insert(0, self.own if is_own else dict(self.networks).get(str(index)))
            readers = [
                type(module).__name__.removesuffix("Network") for module in modules if module is not None
            ]
            form = forms.get(table.form, f"a {table.form} along '{table.axis}'")
            if table.grid:
                form = f"an image of {table.grid[0]} by {table.grid[1]}"
            elif table.is_ragged:
                form = f"a {table.form} of varying length"
            if names := ", ".join(variable.name for variable in table.variables[:8]):
                lines.append(f"{names}: {form}, read by {' and '.join(readers) or 'an MLP'}")
        return lines

    @property
    def _site_modules(self) -> dict[str, Any]:
        modules = self.own if isinstance(self.own, SiteModules) else [self.own]
        return dict(zip(self.config.own_sites, modules, strict=False))

    def _unscaled(self, extracted: list[Rows]) -> Inputs:
        """All inputs, the two kinds of features still on their own scales."""
        scaled = [
            Rows(scaler(rows.values).nan_to_num(0) * rows.present[..., None], rows.present, rows.group)
            for scaler, rows in zip(self.columns, extracted, strict=True)
        ]
        inputs: Inputs = {}
        found = [scaled[0].values[:, 0], *features.vector_features(self.tables[0], extracted[0])]
        for index, (table, rows) in enumerate(zip(self.tables, scaled, strict=True)):
            if table.form == "vector":
                continue
            if table.form == "groups":
                rows, inputs["group_features"], within = self._groups(rows, scaled)
                found += within
            moments, read = features.read_table(table, rows)
            found += moments + features.black_box_features(table, extracted[index])
            inputs[f"rows{index}"], inputs[f"present{index}"] = read.values, read.present
            if rows.group is not None:
                inputs[f"group{index}"] = rows.group
        if self.own is not None and not self.config.own_sites:
            main = scaled[self.main].values
            inputs["own"] = squash(main if main.shape[2] else inputs["group_features"])
        return inputs | {"features": torch.cat(found, 1)}

    def _groups(self, own: Rows, scaled: list[Rows]) -> tuple[Rows, Tensor, list[Tensor]]:
        """The groups as a table, each group's features, and the moments within groups."""
        tables = [(t, rows) for t, rows in zip(self.tables, scaled, strict=True) if rows.group is not None]
        num_groups = own.values.shape[1]
        if num_groups == 1 and tables and not tables[0][0].labels:  # no site or argument of their own
            num_groups = int(tables[0][1].group.max()) + 1  # type: ignore[union-attr]
        columns = [own.values.expand(-1, num_groups, -1)]
        extras, within = [], []
        present = own.present.expand(-1, num_groups)
        for table, rows in tables:
            assert rows.group is not None
            counts, means, centred = group_moments(rows.values, rows.present, rows.group, num_groups)
            moments = table_moments(centred, rows.present, table.covariates)[0]
            within += [moments[:, table.columns :], counts.mean(1).log1p(), (1 / (1 + counts)).mean(1)]
            # An empty group looks like the average one, with a count that says it is empty.
            average = (means * counts).sum(1, keepdim=True) / counts.sum(1, keepdim=True).clamp_min(1)
            means = torch.where(counts > 0, means, average)
            spread = group_moments(centred.square(), rows.present, rows.group, num_groups)[1]
            columns += [counts.log1p(), means]
            extras += [
                (counts == 0).double(),
                0.5 * (spread + 0.01 * spread.mean(1, keepdim=True) + 1e-24).log(),
            ]
        table_rows = torch.cat(columns, -1)
        if not table_rows.shape[2]:
            table_rows = table_rows.new_zeros(*table_rows.shape[:2], 1)
        return Rows(table_rows, present), torch.cat([table_rows, *extras], -1), within


def _whole_site(data: Datasets, name: str) -> Tensor:
    """With NaN in its gaps."""
    values = (data.observed[name] if name in data.observed else data.leaf(name)).double()
    return values.where(data.masks[name], torch.nan) if name in data.masks else values


def _call_own(module: nn.Module, values: Tensor) -> Tensor:
    dtype = next((parameter.dtype for parameter in module.parameters()), torch.float32)
    return module(values.to(dtype)).reshape(len(values), -1).float()
