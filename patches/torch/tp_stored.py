"""Inside a DTensor, a stored weight cannot catch `F.linear`, so each rank would scale its part of the input alone.

A module's new parameter is the only notice that anyone gives when a script shards a layer by hand.
"""

from torch import Tensor, nn

from fp8bridge._torch import fsdp
from fp8bridge._torch.modules import parameter_registration_hooks
from fp8bridge.layers import stored_shards
from fp8bridge.parallel import dtensors
from fp8bridge.patches.ledger import Edit, Patch
from fp8bridge.tensor.wrappers import is_fp8


def _on_new_parameter(module: nn.Module, name: str, parameter: Tensor) -> None:
    is_stored_shard = name == "weight" and dtensors.is_sharded(parameter) and is_fp8(dtensors.local_part(parameter))
    if is_stored_shard and not fsdp.is_managed(module):
        stored_shards.reroute(module)


PATCH = Patch(
    name="torch-tp-stored",
    module="torch",
    errors=["No error: under tensor parallelism, a stored layer rounds its input differently from one process"],
    edits=lambda: [Edit(parameter_registration_hooks(), "fp8bridge", _on_new_parameter)],
)
