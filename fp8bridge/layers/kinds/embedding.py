"""`nn.Embedding` and its subclasses."""

from typing import Any

from torch import nn

from fp8bridge.functional.dequantizing import with_frozen_weight
from fp8bridge.layers.kinds.protocol import Kind

_PRODUCTS = {nn.functional.embedding: with_frozen_weight(nn.functional.embedding, autocasts=False)}


class _Embedding(Kind):
    name = "embedding"
    products = _PRODUCTS
    kernel = "a lookup that decodes only its rows"

    def parameters(self, module: nn.Module) -> tuple[str, ...]:
        return ("weight",) if isinstance(module, nn.Embedding) else ()

    def declared_shape(self, module: Any, parameter: str) -> tuple[int, ...]:
        return module.num_embeddings, module.embedding_dim

    def unsupported_reason(self, module: Any) -> str | None:
        return None if module.max_norm is None else "max_norm rewrites its weight at every lookup"


EMBEDDING = _Embedding()
