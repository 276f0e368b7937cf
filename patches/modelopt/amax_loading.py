"""A quantizer that was not calibrated has no buffer for an amax, and cannot load one."""

from typing import Any

from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from modelopt.torch.quantization.nn import TensorQuantizer

    # The oldest make the buffer themselves. Those that note a checkpoint's version do so only for old checkpoints.
    return "_load_from_state_dict" not in vars(TensorQuantizer) or hasattr(TensorQuantizer, "mopt_ckpt_versn")


def _edits() -> list[Edit]:
    from modelopt.torch.quantization.nn import TensorQuantizer

    upstream = TensorQuantizer._load_from_state_dict

    def load(quantizer: Any, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in ("_amax", "_pre_quant_scale"):
            if prefix + name in state and not hasattr(quantizer, name) and not quantizer._dynamic:
                quantizer.register_buffer(name, state[prefix + name].detach().clone())
        upstream(quantizer, state, prefix, *args, **kwargs)

    return [Edit(TensorQuantizer, "_load_from_state_dict", load)]


PATCH = Patch(
    name="modelopt-amax-loading",
    module="modelopt.torch.quantization",
    errors=['Unexpected key(s) in state_dict: "….input_quantizer._amax"'],
    has_defect=_has_defect,
    edits=_edits,
)
