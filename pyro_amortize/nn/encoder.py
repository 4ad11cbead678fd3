"""From data sets to the inputs of the conditional densities: fixed features, and learned summaries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_amortize.configs import Config
from pyro_amortize.nn.tables import Rows, Table, extract
from pyro_amortize.program.layout import Datasets, join
from pyro_amortize.summaries import CNN, DeepSet, Summary
from pyro_amortize.summaries.layers import Scaler, squash
from pyro_amortize.summaries.moments import group_moments, table_moments, table_quantiles

Inputs = dict[str, Tensor]  # every tensor has one leading row for each data set

POSITION_SCALE = 0.05


@dataclass(frozen=True)
class EncoderConfig(Config):
    """The sizes of an `Encoder`.

    Attributes:
        tables: How the data are laid out.
        widths: Those of the tensors that `Encoder.prepare` gives.
        networks: The summary network of each table that has one, by the table's index.
        has_own_module: Whether the user's own module reads the main table.
    """

    tables: list[Table]
    widths: dict[str, int]
    networks: dict[str, Summary]
    has_own_module: bool = False


def main_table(tables: list[Table]) -> int:
    """The index of the table that the user's `summary=` reads."""
    return next((i for i, table in enumerate(tables) if table.form in ("set", "series", "groups")), 0)


def choose_networks(tables: list[Table], summary: Summary | nn.Module | None) -> dict[str, Summary]:
    networks: dict[str, Summary] = {}
    for index, table in enumerate(tables):
        if table.form == "vector" or (index == main_table(tables) and isinstance(summary, nn.Module)):
            continue
        if index == main_table(tables) and isinstance(summary, Summary):
            networks[str(index)] = summary
        elif table.form == "series":  # a short one is also read whole, so its network can be small
            networks[str(index)] = CNN(width=16, depth=3, out_features=16) if table.flat_rows else CNN()
        else:
            networks[str(index)] = (
                DeepSet(width=32, out_features=16) if table.form == "members" else DeepSet()
            )
    return networks


class Encoder(nn.Module):
    """Turns data sets into vectors. `prepare` computes fixed features once; `forward` runs the networks."""

    def __init__(self, config: EncoderConfig, own: nn.Module | None = None) -> None:
        super().__init__()
        self.config, self.tables, self.main = config, config.tables, main_table(config.tables)
        self.columns = nn.ModuleList(Scaler(table.columns) for table in self.tables)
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
        cls, tables: list[Table], train_set: Sequence[Datasets], summary: Summary | nn.Module | None
    ) -> "Encoder":
        """An encoder whose scalings are those of the training set."""
        extracted = [[extract(table, data) for table in tables] for data in train_set]
        device, own = extracted[0][0].values.device, summary if isinstance(summary, nn.Module) else None
        tables = [_with_positive(table, [rows[i] for rows in extracted]) for i, table in enumerate(tables)]
        draft = cls(EncoderConfig(tables, {}, {})).to(device)
        for index, scaler in enumerate(draft.columns):
            scaler.fit(torch.cat([rows[index].values[rows[index].present] for rows in extracted]))  # type: ignore[operator]
        unscaled = [draft._unscaled(rows) for rows in extracted]
        widths = {name: value.shape[-1] for name, value in unscaled[0].items() if value.is_floating_point()}
        encoder = cls(EncoderConfig(tables, widths, choose_networks(tables, summary), own is not None), own)
        encoder.to(device).columns = draft.columns
        for name in {"features", "group_features"} & set(widths):
            getattr(encoder, name).fit(join([{"": part[name].flatten(0, -2)} for part in unscaled])[""])
        return encoder

    def prepare(self, data: Datasets) -> Inputs:
        return self.prepare_rows(self.extract(data))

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
            if index == self.main and self.own is not None:
                summaries.append(self._call_own(inputs, self.own))
            elif table.form not in ("vector", "members"):
                rows = inputs[f"rows{index}"]
                if table.form == "groups" and members is not None:
                    rows = torch.cat([rows, members], -1)
                summaries.append(self.networks[str(index)](rows, inputs[f"present{index}"]))
        return torch.cat(summaries, -1), members

    def describe(self) -> list[str]:
        """What reads each table, in words."""
        forms = {"vector": "a vector", "groups": "a set of groups", "members": "a set within each group"}
        lines = []
        for index, table in enumerate(self.tables):
            module = dict(self.networks).get(str(index), self.own if index == self.main else None)
            reader = "an MLP" if module is None else type(module).__name__.removesuffix("Network")
            form = forms.get(table.form, f"a {table.form} along '{table.axis}'")
            if names := ", ".join(variable.name for variable in table.variables[:8]):
                lines.append(f"{names}: {form}, read by {reader}")
        return lines

    def _call_own(self, inputs: Inputs, module: nn.Module) -> Tensor:
        dtype = next((parameter.dtype for parameter in module.parameters()), torch.float32)
        values = inputs["own"].to(dtype)
        return module(values[:, 0] if self.main == 0 else values).reshape(len(values), -1).float()

    def _unscaled(self, extracted: list[Rows]) -> Inputs:
        """All inputs, the two kinds of features still on their own scales."""
        scaled = [
            Rows(scaler(rows.values) * rows.present[..., None], rows.present, rows.group)
            for scaler, rows in zip(self.columns, extracted, strict=True)
        ]
        inputs: Inputs = {}
        features = [scaled[0].values[:, 0]]
        for index, (table, rows) in enumerate(zip(self.tables, scaled, strict=True)):
            if table.form == "vector":
                continue
            if table.form == "groups":
                rows, inputs["group_features"], within = self._groups(rows, scaled)
                features += within
            moments, inputs[f"rows{index}"] = _read_table(table, rows)
            features += moments + _black_box_features(table, extracted[index])
            inputs[f"present{index}"] = rows.present
            if rows.group is not None:
                inputs[f"group{index}"] = rows.group
        if self.own is not None:
            main = scaled[self.main].values
            inputs["own"] = squash(main if main.shape[2] else inputs["group_features"])
        return inputs | {"features": torch.cat(features, 1)}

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


def _read_table(table: Table, rows: Rows) -> tuple[list[Tensor], Tensor]:
    """A table's fixed features, and its rows for a network: scaled, and whitened by their moments."""
    values, present = rows.values, rows.present
    covariates = values.shape[2] - 1 if table.form == "groups" else table.covariates
    moments, whitened = table_moments(values, present, covariates)
    count = present.sum(1, keepdim=True).double()
    features = [moments, count.log1p(), (1 + count).rsqrt()]
    columns = [squash(values), squash(whitened)]
    if table.form == "series":
        steps = torch.arange(values.shape[1], device=values.device).expand_as(present)[..., None]
        time = POSITION_SCALE * steps if table.time_column is None else values[..., table.time_column, None]
        columns.insert(0, time.float())
        features += _lagged_moments(values, present, steps.double(), covariates)
        if table.flat_rows:
            features.append(functional.pad(values, (0, 0, 0, table.flat_rows - values.shape[1])).flatten(1))
    return features, torch.cat(columns, -1)


def _with_positive(table: Table, train_set: list[Rows]) -> Table:
    if not table.is_black_box:
        return table
    is_positive = (torch.cat([rows.values[rows.present] for rows in train_set]) > 0).all(0)
    return replace(table, positive=[j for j in range(table.covariates, table.columns) if is_positive[j]])


def _black_box_features(table: Table, rows: Rows) -> list[Tensor]:
    """What a few simulations teach a pooling network badly: extremes, and moments on a log scale."""
    if not table.is_black_box:
        return []
    features = [table_quantiles(rows.values[..., table.covariates :], rows.present)]
    if table.positive:
        logged = rows.values.clone()
        logged[..., table.positive] = logged[..., table.positive].clamp_min(1e-38).log()
        features.append(table_moments(logged, rows.present, table.covariates)[0])
    return features


def _lagged_moments(values: Tensor, present: Tensor, steps: Tensor, covariates: int) -> list[Tensor]:
    """Regressions of the data on time, and on their own last values."""
    data = values[..., covariates:]
    if data.shape[2] > 4:
        return []
    previous = functional.pad(data, (0, 0, 1, -1))
    follows = present & functional.pad(present, (1, -1))
    trend = table_moments(torch.cat([POSITION_SCALE * steps, data], -1), present, 1)[0]
    return [trend, table_moments(torch.cat([previous, data], -1), follows, data.shape[2])[0]]
