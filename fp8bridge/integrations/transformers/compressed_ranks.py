"""In a process group, `from_pretrained` of a compressed-tensors file fails on weights that are on the meta device.

The file loads as floats instead.
"""

from typing import Any

import torch.distributed as dist

from fp8bridge.integrations.transformers import fp8_files
from fp8bridge.patches import ledger
from fp8bridge.patches.ledger import Edit, Patch


def _edits() -> list[Edit]:
    fp8_files.check_supported()
    from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer as Quantizer

    def preprocess(quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        has_ranks = dist.is_initialized() and dist.get_world_size() > 1
        if has_ranks and ledger.is_on(fp8_files.PATCH) and not quantizer.quantization_config.dequantize:
            file = fp8_files.plain_fp8_file(quantizer, kwargs.get("checkpoint_files"))
            if file is not None:
                fp8_files.load_as_floats(quantizer, file)
        return super(Quantizer, quantizer).preprocess_model(model, *args, **kwargs)

    return [Edit(Quantizer, "preprocess_model", preprocess)]


PATCH = Patch(
    name="transformers-compressed-ranks",
    module="transformers.modeling_utils",
    errors=["Cannot copy out of meta tensor; no data!"],
    edits=_edits,
)
