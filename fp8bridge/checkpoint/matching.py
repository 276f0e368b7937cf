"""Whether a checkpoint is this model's."""

from pathlib import Path
from typing import Any

from fp8bridge import adapters
from fp8bridge.adapters.protocol import MASK
from fp8bridge.errors import Error, listed, warn
from fp8bridge.layers import kinds
from fp8bridge.migrations.checkpoints import recipe_names
from fp8bridge.planning import conversion
from fp8bridge.planning.state import HIDDEN, State


def is_for_serving(state: State, content: dict[str, Any]) -> bool:
    """A checkpoint of float weights, read into a model that does not train in FP8."""
    has_floats = all(layer["mode"] == "train" for layer in content["layers"].values())
    trains = any(scheme.mode == "train" for scheme in state.schemes.values())
    return has_floats and not trains and bool(content["layers"] or state.schemes)


def following(state: State, content: dict[str, Any]) -> conversion.Following:
    modes = {layer["mode"] for layer in content["layers"].values()}
    in_fp8 = {
        (module, parameter): name in content["layers"]
        for name, module in state.modules.items()
        if (name in content["layers"]) != (name in state.schemes) and not _is_unlisted(state, content, name)
        for parameter in kinds.claimed(module)
    }
    return conversion.following(state.model, in_fp8, modes.pop()) if len(modes) == 1 else conversion.Following([], {})


def _is_unlisted(state: State, content: dict[str, Any], name: str) -> bool:
    """Returns whether a checkpoint has floats for a layer that the user's own calls have put in FP8."""
    is_training = name in state.schemes and state.schemes[name].mode == "train"
    return is_training and name not in content["layers"] and adapters.describe(state.modules[name]).is_chosen_by_config


def check(state: State, folder: Path, content: dict[str, Any], followed: set[str]) -> None:
    """`followed` names the layers that are going to change between float and FP8."""
    theirs, ours = {*content["model"], *content["ties"], *content["objects"]}, {*state.tensors, *state.objects}
    left_out = set(content.get("left_out", ()))
    if absent := [name for name in left_out if name not in ours or state.tensors[name].is_meta]:
        raise Error(f"{folder} was saved without its stored weights ({listed(absent)}). Load the base model first.")
    ours -= left_out
    differing = {name for name in theirs ^ ours if not state.is_calibrated(name)}
    if is_for_serving(state, content):
        calibrated = {name for name in differing - ours if adapters.is_calibration(name)}
        if calibrated and state.schemes and not any(map(state.is_calibrated, theirs)):
            warn(f"The model has no use for the calibrated scales in {folder}, and computes its own.")
        differing -= calibrated | {name for name in theirs if HIDDEN in name or name.endswith(f".{MASK}")}
    else:
        _check_recipes(state, folder, content, differing, followed)
    for name, layer in state.layers().items():
        saved = content["layers"].get(name, {"variant": None})["variant"]
        if layer["variant"] not in (None, saved) and not _is_unlisted(state, content, name):
            raise Error(
                f"{folder} has another recipe: {name} has {layer['variant']}, and was saved with {saved or 'none'}."
            )
    if masks := [name for name in differing if name.endswith(f".{MASK}")]:
        raise Error(f"{folder} and the model differ in sparsity ({listed(masks)}). Pass prepare the same sparsity=.")
    if differing:
        cause = f"lacks {listed(differing - theirs)}" if differing - theirs else f"also has {listed(differing)}"
        raise Error(f"{folder} is another model's checkpoint: it {cause}. Build the model that was saved.")
    for name in theirs & state.tensors.keys():
        _check_tensor(state, folder, content, name)


def _check_recipes(
    state: State, folder: Path, content: dict[str, Any], differing: set[str], followed: set[str]
) -> None:
    saved_recipes = {each["recipe"] for each in content["layers"].values() if each["mode"] == "inference"}
    for name in sorted((content["layers"].keys() | state.schemes.keys()) - followed):
        saved, own = content["layers"].get(name), state.schemes.get(name)
        is_same = saved and own and saved["mode"] == own.mode and own.recipe in recipe_names(content, saved)
        # Its file had forbidden it to round its inputs as the other layers do.
        is_exempt = content.get("scalings", {}).get(f"{name}.weight", {}).get("float_inputs")
        is_same = is_same or (
            is_exempt and own and own[:2] == (adapters.DEFAULT, "inference") and own.recipe in saved_recipes
        )
        if not (is_same or _is_unlisted(state, content, name)) and f"{name}.weight".lstrip(".") not in differing:
            recipes = [saved and (saved["mode"], saved["recipe"]), own and (own.mode, own.recipe)]
            was, now = ("float" if each is None else "mode={!r}, recipe={!r}".format(*each) for each in recipes)
            raise Error(
                f"{folder} has another recipe: {name} was saved with {was}, and has {now}. Prepare it the same way."
            )


def _check_tensor(state: State, folder: Path, content: dict[str, Any], name: str) -> None:
    key, tensor = content["ties"].get(name, name), state.tensors[name]
    if (shape := content["tensors"][key]["shape"]) != list(tensor.shape) and not state.is_calibrated(name):
        raise Error(f"{folder} is another model's checkpoint: {name} is {shape}, not {list(tensor.shape)}.")
    if name in state.ties and key != content["ties"].get(state.ties[name], state.ties[name]):
        raise Error(f"{folder} is another model's checkpoint: there, {name} is not tied to {state.ties[name]}.")
    if tensor is not state.tensors[key]:
        raise Error(f"{name} was saved tied to {key}. Call model.tie_weights() before prepare.")
