"""`load_state_dict` on the tensors of an FP8 file, as Trainer calls it to resume. torch would take codes for values."""

from typing import Any

import torch
from torch import nn

from fp8bridge._torch.modules import own_parameters
from fp8bridge.formats import conventions, conversions, filling
from fp8bridge.formats.coded import Coded
from fp8bridge.formats.importing import Contents
from fp8bridge.formats.published import Published
from fp8bridge.kernels.formats import PER_GROUP
from fp8bridge.parallel import dtensors
from fp8bridge.tensor.wrappers import WRAPPERS, is_fp8

_IS_WATCHED = "_fp8bridge_watches_files"


def watch(model: nn.Module) -> None:
    if not vars(model).get(_IS_WATCHED):
        vars(model)[_IS_WATCHED] = True
        model.register_load_state_dict_pre_hook(_before_load)


@torch.no_grad()
def _before_load(model: nn.Module, state: dict[str, Any], prefix: str, *unused: object) -> None:
    given = {key.removeprefix(prefix): each for key, each in state.items() if key.startswith(prefix)}
    scales = conventions.scale_keys(given)
    if not scales or (own := model.state_dict(keep_vars=True)).keys() & scales:
        return
    stored = (local for each in own.values() if is_fp8(local := dtensors.local_part(each)))
    blocks = {WRAPPERS[type(each)].recipe(each).weight.block: None for each in stored}
    file = Published((), given, "The state dict").decode(
        conventions.Convention(None, tuple(dict.fromkeys((*blocks, *conventions.USUAL_BLOCKS, PER_GROUP))))
    )
    file.check_codes()
    contents = Contents(model, file, own, conversions.loading_rules(model))
    for key in given.keys() - set(contents.spare):
        del state[prefix + key]
    filler = filling.Filler(model)
    for name, found in contents.found.items():
        path, _, key = name.rpartition(".")
        target, module = own[name], model.get_submodule(path)
        if found.shape == target.shape and isinstance(found, Coded) and is_fp8(dtensors.local_part(target)):
            filler.store((module, key), contents.parts(name, target))
            state[prefix + name] = own_parameters(module)[key]
        else:
            whole = contents.read(name)
            whole = whole.to(target.dtype) if isinstance(whole, Coded) else whole
            state[prefix + name] = whole if dtensors.is_sharded(whole) else dtensors.shard_like(whole, target)
