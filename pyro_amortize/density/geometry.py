"""What probing a model finds about the shape of its posteriors. Each part is sought on first use."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pyro_amortize.density.field import find_field
from pyro_amortize.density.joint import JointDensity
from pyro_amortize.density.labels import SiteLabels
from pyro_amortize.density.reparameterised import Recentrable, SiteCentring
from pyro_amortize.samplers.interfaces import Centring, Geometry, Labels, Split


class ProbedDensity(JointDensity):
    """A `JointDensity` that tells samplers its geometry."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._findings = Findings(self)

    @property
    def geometry(self) -> Geometry:
        return SiteGeometry(self._findings, self)


class Findings:
    """The geometry of one batch of data sets, which every selection from that batch shares."""

    def __init__(self, joint: JointDensity) -> None:
        self.joint = joint

    @cached_property
    def recentrable(self) -> Recentrable | None:
        return Recentrable.of(self.joint)

    @cached_property
    def labels(self) -> SiteLabels | None:
        """A tilt may tell the labels apart."""
        return None if self.joint.tilt else SiteLabels.of(self.joint.program, self.joint.data)

    @cached_property
    def split(self) -> Split | None:
        program = self.joint.program
        field = find_field(program)
        return field.split(self.joint.data.layout, program.model.device) if field else None


@dataclass(frozen=True)
class SiteGeometry(Geometry):
    """The findings, for the data sets of `joint`."""

    findings: Findings
    joint: JointDensity

    @property
    def centring(self) -> Centring | None:
        found = self.findings.recentrable
        return SiteCentring(found, self.joint) if found else None

    @property
    def labels(self) -> Labels | None:
        found = self.findings.labels
        return found and SiteLabels(found.program, self.joint.data, found.axes)

    @property
    def split(self) -> Split | None:
        return self.findings.split
