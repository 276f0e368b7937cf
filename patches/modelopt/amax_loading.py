"""A quantizer that was not calibrated has no buffer for an amax, and cannot load one."""

from typing import Any

from fp8bridge.patches.ledger import Edit, Patch


def _has_defect() -> bool:
    from modelopt.torch.quantization.nn import TensorQuantizer

    own = vars(TensorQuantizer).get("_load_from_state_dict")
    return own is None or "mopt_ckpt_versn" in own.__code__.co_names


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
