"""What `prepare` is going to do to a model."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from fp8bridge.adapters.protocol import Job, Scheme
from fp8bridge.planning.sharding import Sharding
from fp8bridge.planning.survey import Owner


@dataclass
class Plan:
    scheme: Scheme
    convert: list[Owner] = field(default_factory=list)
    adopt: list[Owner] = field(default_factory=list)  # already in FP8, by the backend's own tools
    kept: list[Owner] = field(default_factory=list)  # already in FP8, by an earlier prepare
    skipped: list[tuple[Owner, str]] = field(default_factory=list)
    sharding: Sharding = field(default_factory=Sharding)
    job: Job = field(init=False)
    needs: tuple[str, ...] = ()  # the names of patches

    @property
    def in_fp8(self) -> list[Owner]:
        return self.convert + self.adopt + self.kept

    def follow(self, carried: Callable[[nn.Module], Scheme | None]) -> None:
        """A backend's own tool has the last word on which layers it converts."""
        left = [
            (owner, f"left in float by {self.scheme.backend}") for owner in self.convert if not carried(owner.module)
        ]
        self.convert = [owner for owner in self.convert if carried(owner.module)]
        self.skipped += left
