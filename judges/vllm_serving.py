"""Has vLLM's CPU build serve a dense, a mixture and a multimodal export. It runs in vLLM's environment.

Each is judged by the logits of a prompt, against our own model with the same codes. That build has kernels only for
linear layers with "rowwise", so the mixture's experts stay float.
"""

import copy
import os
import subprocess
import sys
import tempfile
import warnings

os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_NO_USAGE_STATS": "1"}

import torch
import transformers

import fp8bridge

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"num_key_value_heads": 4, "head_dim": 64, "vocab_size": 49152}


def dense(tokenizer):
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM), tokenizer


def mixture(tokenizer):
    config = transformers.Qwen3MoeConfig(**TEXT, num_experts=4, num_experts_per_tok=4, moe_intermediate_size=256)
    return transformers.Qwen3MoeForCausalLM(config), tokenizer


def multimodal(tokenizer):
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    vision = SIZES | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14}
    image = {"image_token_index": len(tokenizer) - 1, "image_seq_length": 4}
    config = transformers.LlavaConfig(vision_config=vision, text_config=TEXT | {"vocab_size": len(tokenizer)}, **image)
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
    options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaForConditionalGeneration(config), transformers.LlavaProcessor(
        pictures, tokenizer, **options
    )


def as_published(model, folder):
    """Loads the model from files with the names that published towers have."""
    from safetensors.torch import load_file, save_file

    model.save_pretrained(folder)
    tensors = load_file(file := f"{folder}/model.safetensors")
    save_file(
        {key.replace("vision_tower.", "vision_tower.vision_model."): each.clone() for key, each in tensors.items()},
        file,
    )
    return type(model).from_pretrained(folder)


@torch.no_grad()
def judge(kind):
    import vllm
    from PIL import Image

    torch.manual_seed(0)
    floats, processor = globals()[kind](transformers.AutoTokenizer.from_pretrained(SMOLLM))
    text, images = "The capital of France is a city that lies on the river", {}
    if kind == "multimodal":
        text, images = (
            f"<image> {text}",
            {"image": Image.effect_mandelbrot((28, 28), (-2, -1, 1, 1), 50).convert("RGB")},
        )
    batch = processor(text=text, return_tensors="pt", **{f"{key}s": each for key, each in images.items()})
    with tempfile.TemporaryDirectory() as folder:
        floats = as_published(floats.bfloat16(), f"{folder}/source")
        skip = {"mixture": "*.experts", "multimodal": ["*.vision_tower", "*.multi_modal_projector"]}.get(kind)
        model = fp8bridge.prepare(copy.deepcopy(floats), mode="inference", recipe="rowwise", skip=skip)
        fp8bridge.export(model, f"{folder}/served", tokenizer=processor)
        options = {"max_model_len": 64, "enforce_eager": True, "max_logprobs": -1, "gpu_memory_utilization": 0.2}
        engine = vllm.LLM(f"{folder}/served", distributed_executor_backend="uni", **options)
        prompt = {"prompt": text} | ({"multi_modal_data": images} if images else {})
        (answer,) = engine.generate(prompt, vllm.SamplingParams(max_tokens=1, logprobs=-1))
    assert answer.prompt_token_ids == batch["input_ids"][0].tolist()
    served = torch.tensor([each.logprob for _, each in sorted(answer.outputs[0].logprobs[0].items())])
    ours, exact = (each(**batch).logits[0, -1].float() for each in (model, floats))
    served, ours, exact = (each - each.mean() for each in (served, ours, exact))
    of_engine, of_fp8 = (float((each - ours).norm() / ours.norm()) for each in (served, exact))
    print(f"{kind}: vLLM is {of_engine:.4f} from our FP8 model, and the float model is {of_fp8:.4f} from it")
    # Two FP8 runs that round apart are further from each other than either is from float.
    assert of_engine < 2**0.5 * of_fp8


if __name__ == "__main__":
    if sys.argv[1:]:
        warnings.simplefilter("ignore")
        judge(sys.argv[1])
    else:  # an engine takes a process to itself
        for kind in ("dense", "mixture", "multimodal"):
            subprocess.run([sys.executable, __file__, kind], check=True)
