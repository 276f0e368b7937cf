"""A model's tensors as transformers and vLLM read them: under which keys, and which of them in FP8."""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import adapters
from fp8bridge.errors import Error, warn
from fp8bridge.formats import conversions, encoding, loaders, serving_formats
from fp8bridge.formats.coded import Coded
from fp8bridge.formats.conversions import Group
from fp8bridge.formats.serving_formats import Layer, Served
from fp8bridge.formats.state import State, listed
from fp8bridge.kernels.formats import E4M3, MX, PER_GROUP, PER_ROW, PER_TILE, Cast
from fp8bridge.layers import kinds
from fp8bridge.parallel import collectives, dtensors
from fp8bridge.tensor import rounding
from fp8bridge.tensor.wrappers import as_floats


class Serving:
    """The constructor decides, refuses and warns, with no collective. With no format, it is for transformers alone."""

    def __init__(self, state: State, format: str | None) -> None:
        state.read_offloaded()
        _check_is_exportable(state)
        self.state, dropped = state, _tied_by_loader(state)
        self.names = [name for name in state.tensors if not state.is_bookkeeping(name) and name not in dropped]
        self.weights = {
            name: encoding.Weight(state, name) for name in state.tensors if encoding.runs_in_fp8(state, name)
        }
        self.floats = {name: reason for name in self.weights if (reason := self._float_reason(name))}
        wanted = {name: each.served for name, each in self.weights.items() if name not in self.floats}
        in_blocks = any(all(each.block == block for each in wanted.values()) for block in (PER_TILE, PER_GROUP))
        self.format = format or (serving_formats.HUB if in_blocks else serving_formats.COMPRESSED)
        serving_formats.check(self.format, {name.removesuffix(".weight"): each for name, each in wanted.items()})
        if format is not None and (not wanted or "weight" in wanted):
            cause = (
                "they cannot hold GPT-2's Conv1D or a convolution. Use fp8bridge.save"
                if self.weights
                else "call prepare first"
            )
            if reasons := [why for name, why in self.floats.items() if self.weights[name].kind is kinds.LINEAR]:
                cause = f"{reasons[0]}. Use fp8bridge.save"
            raise Error(f"Serving formats hold the FP8 nn.Linear layers inside a model, and this has none: {cause}.")
        self.rules = conversions.rules_of(state.model, for_saving=True)
        self._decide([*self.rules, *loaders.unstacking_rules(state.model, self.format)])
        if self.served and (reason := loaders.model_failure_reason(state.model, self.format, self.groups, self.served)):
            self.floats = dict.fromkeys(self.weights, reason) | self.floats
        if self.floats.keys() == self.weights.keys():  # it is a float model's folder, then
            self._decide(self.rules)
        self.rounded_experts = self._round_experts_inputs() if format == serving_formats.COMPRESSED else set()
        self.config = self._config()
        self._warn()

    def _float_reason(self, name: str) -> str | None:
        weight, ties = self.weights[name], self.state.ties
        if weight.kind is not kinds.LINEAR and not weight.kind.is_stack:
            return "serving formats hold only nn.Linear layers and experts in FP8"
        if name in ties or name in ties.values():
            return "serving formats hold no tied weight in FP8"
        if weight.cast.block == PER_GROUP and not weight.scaling.is_mx:
            return "serving formats hold a scale for each 32 inputs only as MXFP8, which backend='native' keeps"
        return None if weight.cast.dtype == E4M3 else "serving formats hold only e4m3"

    def _decide(self, rules: list[Any]) -> None:
        """By sending the model through transformers' conversions on the meta device."""
        state, self.used_rules = self.state, rules
        on_meta = {name: torch.empty(state.tensors[name].shape, device="meta") for name in self.names}
        on_meta |= {name: each.on_meta() for name, each in self.weights.items() if name not in self.floats}
        saved = conversions.as_saved(state.model, on_meta, rules)
        self.groups = conversions.groups(state.model, on_meta, saved, rules)
        self.served: dict[str, Served] = {}
        fused = collections.defaultdict(list)
        for group in self.groups:
            for name in (name for name in group.names if on_meta[name].dim() > 1):
                fused[serving_formats.fused_with(name.rpartition(".")[0]), on_meta[name].dim()].append(group)
            if self.weights.keys() & group.names and (reason := self._serve(group, saved)):
                self._leave_float(group, reason)
        for groups in fused.values():
            for group in groups if len({self.served.get(key) for each in groups for key in each.keys}) > 1 else ():
                self._leave_float(group, "engines fuse it with a layer that is float, or has another recipe")

    def _serve(self, group: Group, saved: Mapping[str, Any]) -> str | None:
        """Returns why a group must be float, if it must."""
        weights = [self.weights[name] for name in group.names if name in self.weights and name not in self.floats]
        if len(weights) < len(group.names) or len({each.served for each in weights}) > 1:
            return "the file joins it with a layer that is float, or has another recipe"
        wanted, is_stack = weights[0].served, weights[0].kind.is_stack
        for key, coded in ((key, saved[key]) for key in group.keys):
            if not isinstance(coded, Coded) or coded.dim() != 2 or not key.endswith(".weight"):
                return "this family saves it in a form that has no FP8 convention"
            if reason := serving_formats.unreadable_reason(self.format, wanted, coded.shape, is_stack):
                return reason
            choices = [each for each in (wanted.block, PER_ROW) if each in serving_formats.BLOCKS[self.format]]
            if (block := next((each for each in choices if _divides(each, coded)), None)) is None:
                return "no serving format has its blocks, as this family saves it"
            self.served[key] = wanted._replace(block=block)
        served = self.served[group.keys[0]]
        return None if is_stack else loaders.layer_failure_reason(self.state, self.format, group, served, self.rules)

    def _leave_float(self, group: Group, reason: str) -> None:
        self.floats |= {name: reason for name in group.names if name in self.weights and name not in self.floats}
        for key in group.keys:
            self.served.pop(key, None)

    def _round_experts_inputs(self) -> set[str]:
        """vLLM takes experts with row scales only beside inputs that are scaled by the token."""
        changed = set()
        for name, keys in ((each.names[0], each.keys) for each in self.groups if each.keys[0] in self.served):
            block, recipe, _ = self.served[keys[0]]
            if self.weights[name].kind.is_stack and block == PER_ROW and recipe != "rowwise":
                self.served |= dict.fromkeys(keys, Served(PER_ROW, "rowwise", is_static=False))
                changed.add(name.rpartition(".")[0])
        return changed

    def _config(self) -> dict[str, Any] | None:
        """None if no layer is in FP8."""
        layers: dict[Layer, Served] = {}
        floats: dict[Layer, None] = {}
        dropped = [Group([name], [name], False) for name in sorted(_tied_by_loader(self.state))]
        for group in (*self.groups, *dropped):
            modules = [name.rpartition(".")[0] for name in group.names if self.state.tensors[name].dim() > 1]
            if not all(modules) or all(isinstance(self.state.modules.get(n), nn.Embedding) for n in modules):
                continue
            path, _, parameter = group.names[0].rpartition(".")
            kind = kinds.of(self.state.modules.get(path, nn.Module()), parameter)
            is_stack = kind is not None and kind.is_stack and kind.is_default
            in_file = [key.rpartition(".")[0] for key in group.keys]
            if is_stack and len(set(in_file)) > 1:  # the parent of the single experts
                in_file = [re.sub(r"\.\d+(\.[^.]+)?$", "", in_file[0])]
            layer = Layer(
                tuple(dict.fromkeys(loaders.with_other_prefix(self.state.model, filter(None, (*modules, *in_file))))),
                is_stack,
            )
            if group.keys[0] in self.served:
                layers[layer] = self.served[group.keys[0]]
            else:
                floats[layer] = None
        floats |= {Layer((name,)): None for name in loaders.heads_to_come(self.state.model)}
        return serving_formats.config(self.format, layers, floats) if layers else None

    def _warn(self) -> None:
        modules = self.state.modules
        if attention := [
            name
            for name, each in modules.items()
            if any(backend.rounds_attention(each, name) for backend in adapters.concerned_with(each))
        ]:
            warn(f"An export leaves attention's inputs in float, and drops {listed(attention)}.")
        in_mx = (name for name, each in self.weights.items() if each.scaling.is_mx and name not in self.floats)
        if self.format == serving_formats.COMPRESSED and any(
            self.state.tensors[n].dtype != torch.bfloat16 for n in in_mx
        ):
            warn(
                "transformers expands MXFP8 from compressed-tensors to bfloat16, and this model has another dtype. "
                "Load the export with dtype=torch.bfloat16, or use format='fp8'."
            )
        if self.rounded_experts:
            warn(
                f"{listed(self.rounded_experts)} will have the recipe 'rowwise', with the same weights: vLLM has no "
                "kernel for FP8 experts whose inputs stay float."
            )
        by_reason = collections.defaultdict(set)
        for name, reason in self.floats.items():
            by_reason[reason].add(name.rpartition(".")[0])
        for name in modules.keys() - self.state.schemes.keys():
            if adapters.rounded_by(modules[name]):
                by_reason["serving formats have no recipe for it"].add(name)
        for reason, names in by_reason.items():
            warn(f"{listed(names)} will be float, with the values that the model has: {reason}.")

    def tensors(self, is_wanted: bool = True) -> Iterator[dict[str, Tensor]]:
        """A few at a time. On a mesh this is a collective, in which a rank that does not want them gets none."""
        return (self._gathered(group, is_wanted) for group in self.groups)

    @torch.no_grad()
    def _gathered(self, group: Group, is_wanted: bool) -> dict[str, Tensor]:
        wholes = {name: _masked(self.state, name) for name in group.names}
        return collectives.together(self.state.mesh, lambda: self._encoded(group, wholes) if is_wanted else {})

    def _encoded(self, group: Group, wholes: dict[str, Tensor]) -> dict[str, Tensor]:
        is_served = group.keys[0] in self.served
        own = {name: self.weights[name].coded(each) if is_served else as_floats(each) for name, each in wholes.items()}
        if group.is_converted:
            saved = conversions.as_saved(self.state.model, own, self.used_rules)
            assert saved.keys() == set(group.keys), "the conversion is the one that ran on the meta device"
        else:
            saved = dict(zip(group.keys, own.values(), strict=True))
        if not is_served:
            is_shared = group.is_converted or group.names[0] in self.state.ties
            return {
                key: each.clone(memory_format=torch.contiguous_format) if is_shared else each
                for key, each in saved.items()
            }
        scale_name = serving_formats.SCALE_NAMES[self.format]
        parts = (encoding.entries(key, self._in_blocks(key, each), scale_name).items() for key, each in saved.items())
        return dict(itertools.chain.from_iterable(parts))

    def _in_blocks(self, key: str, coded: Any) -> Coded:
        block, _, is_static = self.served[key]
        coded.scaling = coded.scaling if is_static else coded.scaling._replace(input_scale=None)
        if (exact := coded.in_blocks(block)) is not None:
            return exact  # type: ignore[no-any-return]
        warn(f"{key} has been scaled in parts, as after a write into its shards, so it is rounded again as a whole.")
        cast = MX if coded.scaling.is_mx else Cast(block)
        return Coded(*rounding.quantize(coded.dequantized(torch.float32), cast), coded.scaling)


def _divides(block: tuple[int, int], coded: Coded) -> bool:
    """Whether repeating the scales can give that block."""
    pairs = zip(coded.block, block, coded.shape, strict=True)
    return all(not old or old >= size or (new and old % new == 0) for old, new, size in pairs)


def _check_is_exportable(state: State) -> None:
    if unmerged := [name for name in state.tensors if ".lora_" in name or ".base_layer." in name]:
        raise Error(
            f"The model has unmerged LoRA or other adapters ({listed(unmerged)}). Merge them, or serve them apart."
        )
    if empty := [name for name, each in state.tensors.items() if each.is_meta]:
        raise Error(f"{listed(empty)} is on the meta device. Load the model's weights first.")
    if state.stage is not None:
        raise Error("This is one stage of a pipeline. Load the whole model, and export that.")


def _tied_by_loader(state: State) -> set[str]:
    """Any other tied tensor is written under each of its names."""
    tensors, declared = state.tensors, loaders.declared_ties(state)
    return {name for name, source in declared.items() if name in tensors and tensors[name] is tensors.get(source)}


def _masked(state: State, name: str) -> Tensor:
    whole, mask = dtensors.whole(state.tensors[name]), state.tensors.get(name.removesuffix("weight") + adapters.MASK)
    return whole if mask is None else whole * dtensors.whole(mask).to(whole.device)
