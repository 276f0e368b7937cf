"""The scales of an FP8 KV cache: one for the keys and one for the values of each attention module."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8bridge import adapters, batches
from fp8bridge._torch import fsdp
from fp8bridge.engines import sglang
from fp8bridge.errors import Error, listed, warn
from fp8bridge.formats.weight_conversions import SavedGroup
from fp8bridge.kernels.scaling import PER_TENSOR, Cast
from fp8bridge.parallel import agreement, feeding
from fp8bridge.planning.calibration import scale_for
from fp8bridge.planning.state import State

Amaxes = Mapping[str, tuple[float, float]]
"""Of the keys and the values, by the name of their attention module."""

_OPTION = "kv_cache"


def measured(state: State, given: Iterable[Any]) -> Amaxes:
    """Runs the batches, and returns the amaxes of what is cached. It raises on every rank of the mesh, or on none."""
    model, recorder = state.model, _Recorder(state)
    agreement.together(state.mesh, lambda: _check_has_cache(model, given))
    with contextlib.ExitStack() as stack:
        stack.callback(fsdp.reshard, model)
        stack.enter_context(batches.evaluating(model))
        stack.enter_context(model.register_forward_pre_hook(_ask_for_cache, with_kwargs=True))
        stack.enter_context(model.register_forward_hook(recorder.check_output))
        for module, name in {each: name for name, each in reversed(state.modules.items())}.items():
            enter = functools.partial(recorder.enter, name)
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(recorder.leave, always_call=True))
        agreement.together(state.mesh, lambda: feeding.feed(model, _OPTION, given, state.mesh))
    agreement.together(state.mesh, recorder.check)
    amaxes = recorder.amaxes.shared(_OPTION, state.mesh)
    found = {name: (amaxes[f"{name}.k"], amaxes[f"{name}.v"]) for name in recorder.names}
    # Engines cache latent attention as one vector, under the keys' scale.
    return {name: (max(pair),) * 2 if _is_latent(state.modules[name]) else pair for name, pair in found.items()}


def calibrated(state: State) -> Amaxes:
    """Returns the KV-cache amaxes that the backend calibrated, if it has them for every attention layer."""
    if _refusal(state.model):
        return {}
    own = {name: adapters.describe(each).amaxes for name, each in state.modules.items() if not _is_latent(each)}
    found = {name: (float(each["k"]), float(each["v"])) for name, each in own.items() if each.keys() >= {"k", "v"}}
    return {} if _others_of_their_kind(state, found) else found


def scales(amaxes: Amaxes, groups: Sequence[SavedGroup]) -> dict[str, Tensor]:
    """Returns the scales, under the name that each attention module has in the file, which its projections show."""
    keys = {
        name: key for each in groups if not each.is_converted for name, key in zip(each.names, each.keys, strict=True)
    }
    parents = {name.rsplit(".", 2)[0]: key.rsplit(".", 2)[0] for name, key in keys.items() if key.endswith(".weight")}
    least = Cast(PER_TENSOR).least_amax
    return {
        f"{parents.get(name, name)}.{role}_scale": torch.tensor([scale_for(max(amax, least))], dtype=torch.float32)
        for name, pair in amaxes.items()
        for role, amax in zip("kv", pair, strict=True)
    }


def under_engines_names(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Returns tensors with each scale of the cache under all the names that the family's readers need."""
    renamed = {}
    for key, each in tensors.items():
        if not key.endswith(("self_attn.k_scale", "self_attn.v_scale")):
            renamed[key] = each
            continue
        attention, _, leaf = key.rpartition(".")
        places = sglang.CACHE_SCALE_PLACES.get(_family(model), ("",))
        renamed |= {f"{attention}.{place}{leaf}": each.clone() for place in places}
    return renamed


def warn_of_readers(state: State) -> None:
    """Says which programs will not read the scales of this family's cache."""
    places = sglang.CACHE_SCALE_PLACES.get(family := _family(state.model))
    if any(map(_is_latent, state.modules.values())):
        warn(
            "vLLM reads no scales of a KV cache for latent attention, and takes 1 for them. "
            "Serve it there with --kv-cache-dtype bfloat16, or use SGLang."
        )
    if places is None:
        warn(
            f"SGLang is not known to read the scales of a KV cache for {family}. If its log says that it has dropped "
            "them, serve it there with --kv-cache-dtype bf16."
        )
    elif "" not in places:
        warn(
            f"transformers will find no scales of the KV cache, since SGLang refuses its names for them in {family}. "
            "To load this export in transformers, pass an Fp8Config."
        )


def _family(model: Any) -> str:
    config = getattr(model, "config", None)
    return str(getattr(getattr(config, "text_config", config), "model_type", type(model).__name__))


def _check_has_cache(model: nn.Module, given: Any) -> None:
    feeding.check(_OPTION, given)
    if reason := _refusal(model):
        raise _refused(model, reason)


def _refusal(model: Any) -> str | None:
    if not hasattr(model, "can_generate") or not model.can_generate():
        return "it is no transformers model that generates text"
    return "engines have no scales for an encoder-decoder's two caches" if model.config.is_encoder_decoder else None


def _refused(model: nn.Module, reason: str) -> Error:
    return Error(f"The KV cache of a {type(model).__name__} cannot be measured: {reason}. Leave {_OPTION} unset.")


def _is_latent(module: nn.Module) -> bool:
    return isinstance(vars(module).get("kv_lora_rank"), int)


def _others_of_their_kind(state: State, names: Iterable[str]) -> list[str]:
    """Returns the other modules of these modules' classes, since a loader wants a scale for each."""
    modules = {state.modules[name] for name in names}
    classes = set(map(type, modules))
    return [name for name, each in state.modules.items() if type(each) in classes and each not in modules]


def _ask_for_cache(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Switches the cache on for a call, since training often switches it off in the config."""
    return args, kwargs | {"use_cache": True}


def _cache_among(values: Iterable[Any]) -> Any:
    return next((each for each in values if hasattr(each, "update") and hasattr(each, "get_seq_length")), None)


class _Recorder:
    """Sees what is put into the cache. Afterwards a sliding window has dropped all but the last tokens."""

    def __init__(self, state: State) -> None:
        self.state, self.amaxes = state, feeding.Amaxes()
        self.names: dict[str, None] = {}  # of the modules that have written
        self.running: list[tuple[str, Any]] = []  # the innermost is last, with the cache that it was given
        self.layers: set[int] = set()
        self.reasons: list[str] = []  # to refuse, once no rank waits in a forward

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.running.append((name, cache := _cache_among((*args, *kwargs.values()))))
        if cache is not None:
            cache.update = functools.partial(self._update, cache)

    def leave(self, *unused: object) -> None:
        _, cache = self.running.pop()
        if cache is not None and not any(cache is each for _, each in self.running):
            del cache.update

    def _update(self, cache: Any, *args: Any, **kwargs: Any) -> Any:
        update, name = type(cache).update, self.running[-1][0]
        _, keys, values, layer, *_ = inspect.signature(update).bind(cache, *args, **kwargs).args
        module: Any = self.state.modules[name]
        if _is_latent(module) and keys.shape[-1] != module.kv_lora_rank:
            self.reasons.append(
                f"this transformers caches other tensors for the latent attention of {name} than engines"
            )
        self.amaxes.note(f"{name}.k", keys.transpose(1, -2))  # with the tokens second, as the mask has them
        self.amaxes.note(f"{name}.v", values.transpose(1, -2))
        self.names[name] = None
        self.layers.add(layer)
        return update(cache, *args, **kwargs)

    def check_output(self, model: nn.Module, args: object, output: Any) -> None:
        cache = _cache_among(output.values() if isinstance(output, Mapping) else output)
        if cache is None or not self.layers:
            self.reasons.append("it returns no cache of keys and values")
        for index, layer in enumerate(getattr(cache, "layers", ())):
            is_filled = isinstance(keys := getattr(layer, "keys", None), Tensor) and keys.numel() > 0
            if hasattr(layer, "update_compressed_states") or (is_filled and index not in self.layers):
                self.reasons.append(
                    f"layer {index} has a {type(layer).__name__}, which holds more than keys and values"
                )

    def check(self) -> None:
        if others := _others_of_their_kind(self.state, self.names):
            self.reasons.append(f"{listed(others)} writes nothing to it")
        if self.reasons:
            raise _refused(self.state.model, self.reasons[0])
