"""The names under which ComfyUI reads a diffusion model: those of the model's makers, and not diffusers' own.

Each table maps diffusers' name of a layer or a tensor to the original one. `{}` stands for a block's number. Layers
with one original name are joined along their outputs, in the table's order.
"""


def _within(ours: str, theirs: str, names: dict[str, str]) -> dict[str, str]:
    return {f"{ours}.{own}": f"{theirs}.{original}" for own, original in names.items()}


_FLUX_EMBEDDER = {"linear_1": "in_layer", "linear_2": "out_layer"}
_FLUX_DOUBLE_BLOCK = {
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    **dict.fromkeys(("attn.to_q", "attn.to_k", "attn.to_v"), "img_attn.qkv"),
    **dict.fromkeys(("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"), "txt_attn.qkv"),
    "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    **_within("ff.net", "img_mlp", {"0.proj": "0", "2": "2"}),
    **_within("ff_context.net", "txt_mlp", {"0.proj": "0", "2": "2"}),
}
_FLUX_SINGLE_BLOCK = {
    "norm.linear": "modulation.lin",
    **dict.fromkeys(("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"), "linear1"),
    "attn.norm_q.weight": "norm.query_norm.scale",
    "attn.norm_k.weight": "norm.key_norm.scale",
    "proj_out": "linear2",
}
_FLUX = {
    **_within("time_text_embed.timestep_embedder", "time_in", _FLUX_EMBEDDER),
    **_within("time_text_embed.text_embedder", "vector_in", _FLUX_EMBEDDER),
    **_within("time_text_embed.guidance_embedder", "guidance_in", _FLUX_EMBEDDER),
    "context_embedder": "txt_in",
    "x_embedder": "img_in",
    **_within("transformer_blocks.{}", "double_blocks.{}", _FLUX_DOUBLE_BLOCK),
    **_within("single_transformer_blocks.{}", "single_blocks.{}", _FLUX_SINGLE_BLOCK),
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    "proj_out": "final_layer.linear",
}

_WAN_ATTENTION = {"to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "o", "norm_q": "norm_q", "norm_k": "norm_k"}
_WAN_IMAGE_ATTENTION = {"add_k_proj": "k_img", "add_v_proj": "v_img", "norm_added_k": "norm_k_img"}
_WAN_BLOCK = {
    **_within("attn1", "self_attn", _WAN_ATTENTION),
    **_within("attn2", "cross_attn", _WAN_ATTENTION | _WAN_IMAGE_ATTENTION),
    **_within("ffn.net", "ffn", {"0.proj": "0", "2": "2"}),
    "norm2": "norm3",
    "scale_shift_table": "modulation",
}
_WAN_IMAGE_EMBEDDER = {"norm1": "proj.0", "ff.net.0.proj": "proj.1", "ff.net.2": "proj.3", "norm2": "proj.4"}
_WAN = {
    "patch_embedding": "patch_embedding",
    **_within("condition_embedder.time_embedder", "time_embedding", {"linear_1": "0", "linear_2": "2"}),
    **_within("condition_embedder.text_embedder", "text_embedding", {"linear_1": "0", "linear_2": "2"}),
    **_within("condition_embedder.image_embedder", "img_emb", _WAN_IMAGE_EMBEDDER | {"pos_embed": "emb_pos"}),
    "condition_embedder.time_proj": "time_projection.1",
    **_within("blocks.{}", "blocks.{}", _WAN_BLOCK),
    "proj_out": "head.head",
    "scale_shift_table": "head.modulation",
}

NAMES = {"FluxTransformer2DModel": _FLUX, "WanTransformer3DModel": _WAN}
PUBLISHED_WITH_DIFFUSERS_NAMES = ("QwenImageTransformer2DModel",)
SWAPPED_HALVES = ("final_layer.adaLN_modulation.1",)  # its outputs are shift and scale, and diffusers' scale and shift
