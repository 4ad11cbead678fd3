"""What was found out about a model. It holds names and no data, so it can be saved with a guide."""

from dataclasses import dataclass, field, replace
from typing import Any

# What is said of an axis that is ordered, and of one that is exchangeable.
BASES = {
    "density": ("ordered: permuting it changes the density", "exchangeable: permuting it keeps the density"),
    "declaration": ("", "exchangeable: its elements are declared independent, and get alike parameters"),
    "simulations": (
        "ordered: its simulations depend on the position, or on their neighbours",
        "exchangeable: it is a plate, and a permutation test found no order in its simulations",
    ),
    "nothing": ("taken as ordered: no plate says otherwise", "taken as exchangeable"),
}


@dataclass(frozen=True)
class Axis:
    """A dimension that several sites and arguments share, such as the rows of a table."""

    name: str
    length: int
    exchangeable: bool
    plated: bool
    sites: dict[str, int]  # the dimension of each member that runs along the axis
    arguments: dict[str, int]
    counts: list[str] = field(default_factory=list)  # integer arguments that give its length
    labels: dict[str, int] = field(default_factory=dict)  # index arguments into it, and their first index
    basis: str = "density"  # how `exchangeable` was decided: a key of BASES

    @property
    def finding(self) -> str:
        """Whether its order matters, and how that is known, in the words of `explain()`."""
        return BASES[self.basis][self.exchangeable]


@dataclass(frozen=True)
class Structure:
    """Roles of the sites and of the arguments' leaves, and the symmetries between them."""

    declared: list[str] = field(default_factory=list)  # sites that the user named as observed
    latent: list[str] = field(default_factory=list)
    dynamic_support: list[str] = field(default_factory=list)  # latents whose bounds follow other values
    imputed: list[str] = field(default_factory=list)  # gaps of `obs_mask` that nothing else reads
    sums_discrete: bool = False

    observed: list[str] = field(default_factory=list)  # observed sites that the networks read
    derived: list[str] = field(default_factory=list)  # they observe a value that follows a latent: no data
    computed: list[str] = field(default_factory=list)  # a Delta that observes its own value: no data either
    masked: list[str] = field(default_factory=list)
    gapped: list[str] = field(default_factory=list)  # simulated sites in which NaN marks a gap
    ragged: dict[str, list[int]] = field(default_factory=dict)  # those of varying length, as they are padded
    simulated: dict[str, list[int]] = field(default_factory=dict)  # the `dims` of each `Simulated` site
    bounded: list[str] = field(default_factory=list)  # their supports have ends that no latent moves

    data: list[str] = field(default_factory=list)  # arguments that observed values come from
    covariates: list[str] = field(default_factory=list)
    mask_arguments: list[str] = field(default_factory=list)  # they decide what is masked
    autoregressive_args: list[str] = field(default_factory=list)  # data that simulation writes into
    stepwise: int = 0  # if it must write them one step at a time: 1 along the first dimension, -1 the last

    axes: list[Axis] = field(default_factory=list)
    group_axis: str | None = None  # its latents are independent given the others

    no_density: str | None = None  # each of these says why, where it is so
    no_prior_draws: str | None = None
    no_simulator: str | None = None

    @property
    def inputs(self) -> set[str]:
        """The arguments that the density depends on, even when the observed values are given by site."""
        return {*self.covariates, *self.mask_arguments, *self.autoregressive_args}

    @property
    def incomplete(self) -> dict[str, Any]:
        """The fields that say how data with gaps, or of varying length, are read."""
        return {"gapped": self.gapped, "ragged": self.ragged}

    @property
    def groups(self) -> Axis | None:
        return next((axis for axis in self.axes if axis.name == self.group_axis), None)

    @property
    def local(self) -> dict[str, int]:
        """The latents that belong to groups, each with the dimension that runs over the groups."""
        members = self.groups.sites if self.groups else {}
        return {name: members[name] for name in self.latent if name in members}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Structure":
        """The inverse of `dataclasses.asdict`."""
        return replace(cls(**fields), axes=[Axis(**axis) for axis in fields["axes"]])
