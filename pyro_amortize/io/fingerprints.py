"""Reading the fingerprint of a model, as any release stored it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pyro_amortize.program.calls import Call
from pyro_amortize.program.fingerprint import Fingerprint, Sums, differing_sites, finite_sum
from pyro_amortize.program.made_up import EXAMPLE, Pattern
from pyro_amortize.program.program import Program
from pyro_amortize.program.reach import Reach
from pyro_amortize.program.sketches import Sample
from pyro_amortize.randomness import seeded


def read_fingerprint(fields: Mapping[str, Any]) -> Fingerprint:
    """The inverse of `Fingerprint.to_dict`. Earlier releases also kept a trial on the example."""
    parsed: dict[str, Any] = {
        "trials": {name: sums for name, sums in fields.get("trials", {}).items() if name != EXAMPLE},
        "simulations": Sample(**fields["simulations"]) if fields.get("simulations") else None,
        "known": [Reach(*state) for state in fields.get("known", ())],
        "example": {},
    }
    parsed = {"simulates": True} | dict(fields) | parsed
    sums = parsed.pop("sums", None)
    return FingerprintV1(**parsed, sums=sums) if sums else Fingerprint(**parsed)


@dataclass
class FingerprintV1(Fingerprint):
    """The first release measured only `sums`, on positive arguments."""

    sums: Sums = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"sums": self.sums}

    def changed_sites(self, program: Program, call: Call | None = None) -> list[str]:
        call = call or program.example.call

        def measure(counts_all: bool) -> Sums:
            with seeded(0):
                runs = [
                    self._run(program, call, "positive", Pattern(phase, 1.0), counts_all)
                    for phase in (0.0, 2.0)
                ]
            return {name: [finite_sum(run[name][1]) for run in runs] for name in runs[0] if name in runs[1]}

        # That release counted deterministic sites in the phase, and this model may have gained some.
        now = measure(True)
        if not now or not (changed := differing_sites(self.sums, now)):
            return []
        noisy = differing_sites(now, measure(True))
        return [
            name
            for name in min(changed, differing_sites(self.sums, measure(False)), key=len)
            if name not in noisy
        ]
