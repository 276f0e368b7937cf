"""The way into a layer for inference: its weight is replaced, wherever that is held."""

from torch import Tensor, nn

from fp8bridge import ties
from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import own_parameters
from fp8bridge.layers import stored_shards
from fp8bridge.parallel import dtensors
from fp8bridge.tensor.wrappers import is_fp8, unpack


def is_inference(tensor: Tensor) -> bool:
    """Whether any part of it was made under `inference_mode`."""
    local = dtensors.local_part(tensor)
    return any(each.is_inference() for each in (tensor, local, *(unpack(local)[:2] if is_fp8(local) else ())))


class Replacer:
    """Holds no reference to a weight, so that each float one is freed before the next is quantized."""

    def __init__(self, model: nn.Module) -> None:
        self.records, self.holders = fsdp.records(model), ties.holders(model)

    def replace(self, module: nn.Module, name: str, stored: Tensor) -> nn.Parameter:
        """In every module that is tied to this one, and in FSDP's record."""
        parameter, record = nn.Parameter(stored, requires_grad=False), self.records.get((module, name))
        for _, holder, attribute in self.holders.pop(id(own_parameters(module)[name]), [("", module, name)]):
            if record is None:
                setattr(holder, attribute, parameter)
            elif fsdp.tp_spec(record) is not None:
                stored_shards.reroute(holder)
        if record is not None:
            fsdp.replace(record, parameter)
        return parameter
