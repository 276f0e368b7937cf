"""The programs that read our exports. An export follows the rules of all of them."""

from fp8bridge.engines import sglang, transformers, vllm

ENGINES = (transformers.ENGINE, vllm.ENGINE, sglang.ENGINE)
