"""What `prepare` is going to do to a model."""

from dataclasses import dataclass, field

from fp8bridge.adapters import WEIGHT_ONLY
from fp8bridge.adapters.protocol import Adapter, Job, Scheme
from fp8bridge.planning.sharding import Sharding
from fp8bridge.planning.targets import Target


@dataclass
class Plan:
    scheme: Scheme
    convert: list[Target] = field(default_factory=list)
    adopt: list[Target] = field(default_factory=list)  # already in FP8, by the backend's own tools
    kept: list[Target] = field(default_factory=list)  # already in FP8, by an earlier prepare
    trained: list[Target] = field(default_factory=list)  # to be reverted first, and then converted or skipped
    skipped: list[tuple[Target, str]] = field(default_factory=list)
    sharding: Sharding = field(default_factory=Sharding)
    job: Job = field(init=False)
    needs: tuple[str, ...] = ()  # the names of patches

    @property
    def in_fp8(self) -> list[Target]:
        return self.convert + self.adopt + self.kept

    def for_backend(self, targets: list[Target]) -> list[Target]:
        """Those that the backend converts by itself, which leaves out stacked experts and what has another scheme."""
        return [target for target in targets if self.scheme_for(target) is self.scheme and not target.is_stack]

    def scheme_for(self, target: Target) -> Scheme:
        """Stored embeddings and convolutions have one of their own."""
        return self.scheme if target.takes_recipe or self.scheme.mode == "train" else WEIGHT_ONLY

    def follow(self, adapter: Adapter) -> None:
        """A backend's own tool has the last word on which layers it converts."""
        left = {target: None for target in self.for_backend(self.convert) if not adapter.existing_scheme(target.module)}
        left |= {
            each: None for each in self.convert if each.module in self.job.experts and not adapter.rounds(each.module)
        }
        self.convert = [target for target in self.convert if target not in left]
        self.skipped += [(target, f"left in float by {self.scheme.backend}") for target in left]
