"""The programs that read our exports. An export follows the rules of all of them."""

from fp8bridge.engines import sglang, transformers, vllm

ENGINES = (transformers.ENGINE, vllm.ENGINE, sglang.ENGINE)


def fused_with(name: str) -> str:
    """A name that is the same for all parts of a layer that an engine fuses."""
    parent, _, leaf = name.rpartition(".")
    joined = (parts[0] for engine in ENGINES for parts in engine.fused.values() if leaf in parts)
    return f"{parent}.{next(joined, leaf)}"
