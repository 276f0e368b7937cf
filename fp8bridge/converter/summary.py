"""What `convert` has done."""

import dataclasses
import posixpath
from collections.abc import Mapping

from fp8bridge import tables
from fp8bridge.converter.job import ConvertJob
from fp8bridge.errors import listed
from fp8bridge.formats.conventions.diffusers_folder import DiffusersFolder
from fp8bridge.tables import without_indices


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    target: str
    source_bytes: int  # of the weights
    target_bytes: int
    converted: list[str]  # the layers that are written in FP8
    skipped: dict[str, str]  # those that are written in float, with the reasons
    worst_layer: str | None  # None if every FP8 weight has the source's values
    worst_error: float  # relative, in L2
    needs_import: bool = False  # only fp8bridge teaches diffusers the format
    left_behind: dict[str, str] = dataclasses.field(default_factory=dict)  # of the source, with the reasons

    def __repr__(self) -> str:
        sizes = (
            f"{_size(self.source_bytes)} to {_size(self.target_bytes)} ({self.target_bytes / self.source_bytes:.2f}x)"
        )
        parts: list[str | tables.Table] = [f"Wrote {self.target}: {sizes}, with {len(self.converted)} layers in FP8."]
        if self.worst_layer is not None:
            parts.append(f"The largest error of a weight is {self.worst_error:.1%}, in {self.worst_layer}.")
        elif self.converted:
            parts.append("Every FP8 weight has the values that it has in the source.")
        if self.needs_import:
            parts.append("diffusers loads it after `import fp8bridge.auto`.")
        for title, reasons in (("in float", self.skipped), ("left behind", self.left_behind)):
            groups: dict[str, list[str]] = {}
            for name, reason in reasons.items():
                groups.setdefault(reason, []).append(name)
            rows = [(_folded(names), str(len(names)), reason) for reason, names in groups.items()]
            parts += ["", tables.Table((title, "count", "reason"), rows)] if rows else []
        return tables.text(*parts)


def of(
    target: str,
    jobs: Mapping[str, ConvertJob],
    copied: Mapping[str, str],
    left: Mapping[str, str],
    source_bytes: int,
    target_bytes: int,
) -> Summary:
    """`jobs` and `copied` are by a pipeline's components. A model by itself has no name."""
    converted, skipped, errors = list[str](), dict(copied), dict[str, float]()
    left = dict(left)
    for component, job in jobs.items():
        prefix, floats = f"{component}." if component else "", job.floats()
        left |= {posixpath.join(component, name): reason for name, reason in job.source.origin.left.items()}
        skipped |= {prefix + name: reason for name, reason in floats.items()}
        layers = dict.fromkeys(name.rpartition(".")[0] for name in job.writer.weights)
        converted += [prefix + name for name in layers if name not in floats]
        errors |= {prefix + job.worst[0].removesuffix(".weight"): job.worst[1]} if job.worst[1] else {}
    worst = max(errors, key=errors.__getitem__, default=None)
    needs_import = any(
        isinstance(job.writer.convention, DiffusersFolder) and job.writer.weights for job in jobs.values()
    )
    largest = max(errors.values(), default=0.0)
    return Summary(target, source_bytes, target_bytes, converted, skipped, worst, largest, needs_import, left)


def _folded(names: list[str]) -> str:
    return listed({without_indices(name) for name in names} if len(names) > 3 else names)


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
