"""From data sets to the inputs of the conditional densities: fixed features, and learned summaries."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_amortize.guides.tables import Rows, Table, extract
from pyro_amortize.program.layout import Datasets, join
from pyro_amortize.summaries import CNN, DeepSet, Summary
from pyro_amortize.summaries.moments import group_moments, table_moments
from pyro_amortize.summaries.scaling import Scaler, squash

Inputs = dict[str, Tensor]  # every tensor has one leading row for each data set

MEMBERS = DeepSet(width=32, out_features=16)
BESIDE_FLAT = CNN(width=16, depth=3, out_features=16)  # a short series also reaches the trunk whole
POSITION_SCALE = 0.05


class Encoder(nn.Module):
    """`prepare` does the fixed work once for each data set; `forward` runs the summary networks.

    `widths` are those of the tensors that `prepare` gives, and are measured by `Encoder.fitted`.
    """

    def __init__(
        self, tables: list[Table], widths: dict[str, int], summary: Summary | nn.Module | None
    ) -> None:
        super().__init__()
        self.tables, self.widths = tables, widths
        self.columns = nn.ModuleList(Scaler(table.columns) for table in tables)
        self.features = Scaler(widths.get("features", 0))
        self.group_features = Scaler(widths.get("group_features", 0))
        self.networks = nn.ModuleDict()
        self.main = next(
            (i for i, table in enumerate(tables) if table.form in ("set", "series", "groups")), 0
        )
        self.own = summary if isinstance(summary, nn.Module) else None
        self.member_width = sum(MEMBERS.out_features for table in tables if table.form == "members")
        for index, table in enumerate(tables if widths else []):
            if table.form == "vector" or (index == self.main and self.own is not None):
                continue
            default = {"series": BESIDE_FLAT if table.flat_rows else CNN(), "members": MEMBERS}.get(
                table.form, DeepSet()
            )
            chosen = summary if isinstance(summary, Summary) and index == self.main else default
            extra = self.member_width if table.form == "groups" else 0
            self.networks[str(index)] = chosen.build(widths[f"rows{index}"] + extra)

    @classmethod
    def fitted(
        cls, tables: list[Table], pilot: Sequence[Datasets], summary: Summary | nn.Module | None
    ) -> "Encoder":
        """An encoder whose scalings are those of the pilot simulations."""
        extracted = [[extract(table, data) for table in tables] for data in pilot]
        draft = cls(tables, {}, None).to(extracted[0][0].values.device)
        for index, scaler in enumerate(draft.columns):
            scaler.fit(torch.cat([rows[index].values[rows[index].present] for rows in extracted]))  # type: ignore[operator]
        unscaled = [draft._unscaled(rows) for rows in extracted]
        widths = {name: value.shape[-1] for name, value in unscaled[0].items() if value.is_floating_point()}
        encoder = cls(tables, widths, summary).to(extracted[0][0].values.device)
        encoder.columns = draft.columns
        for name in {"features", "group_features"} & set(widths):
            getattr(encoder, name).fit(join([{"": part[name].flatten(0, -2)} for part in unscaled])[""])
        return encoder

    def prepare(self, data: Datasets) -> Inputs:
        inputs = self._unscaled([extract(table, data) for table in self.tables])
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
            features += moments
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


def _lagged_moments(values: Tensor, present: Tensor, steps: Tensor, covariates: int) -> list[Tensor]:
    """Regressions of the data on time, and on their own last values."""
    data = values[..., covariates:]
    if data.shape[2] > 4:
        return []
    previous = functional.pad(data, (0, 0, 1, -1))
    follows = present & functional.pad(present, (1, -1))
    trend = table_moments(torch.cat([POSITION_SCALE * steps, data], -1), present, 1)[0]
    return [trend, table_moments(torch.cat([previous, data], -1), follows, data.shape[2])[0]]
