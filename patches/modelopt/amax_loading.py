"""A quantizer that was not calibrated has no buffer for an amax, and cannot load one."""

from typing import Any

from fp8bridge.patches.ledger import Edit, Patch

_BUFFERS = ("_amax", "_pre_quant_scale")


def _has_defect() -> bool:
    from modelopt.torch.quantization.nn import TensorQuantizer

    # The oldest make the buffer themselves. Those that note a checkpoint's version do so only for old checkpoints.
    return "_load_from_state_dict" not in vars(TensorQuantizer) or hasattr(TensorQuantizer, "mopt_ckpt_versn")


def _edits() -> list[Edit]:
    from modelopt.torch.opt.dynamic import DynamicModule
    from modelopt.torch.quantization.nn import TensorQuantizer

    upstream = TensorQuantizer._load_from_state_dict

    def load(quantizer: Any, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in _BUFFERS:
            if prefix + name in state and not hasattr(quantizer, name) and not quantizer._dynamic:
                quantizer.register_buffer(name, state[prefix + name].detach().clone())
        upstream(quantizer, state, prefix, *args, **kwargs)

    def load_layer(layer: Any, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A quantizer does not know its layer's device, and a state dict is often on the CPU."""
        device = next((each.device for each in layer.parameters() if not each.is_meta), None)
        own = [name for name, _ in layer.named_children() if "quantizer" in name]
        for key in list(state) if device else ():
            if key.endswith(_BUFFERS) and key.removeprefix(prefix).partition(".")[0] in own:
                state[key] = state[key].to(device)
        super(DynamicModule, layer)._load_from_state_dict(state, prefix, *args, **kwargs)

    return [
        Edit(TensorQuantizer, "_load_from_state_dict", load),
        Edit(DynamicModule, "_load_from_state_dict", load_layer),
    ]


PATCH = Patch(
    name="modelopt-amax-loading",
    module="modelopt.torch.quantization",
    errors=['Unexpected key(s) in state_dict: "….input_quantizer._amax"'],
    has_defect=_has_defect,
    edits=_edits,
)
