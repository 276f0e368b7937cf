"""Wrote this folder, at commit 91f92e7. The files stand for what users have stored: never write them again."""

from pathlib import Path

import peft
import torch
import transformers
from support import tokens

import fp8bridge

HERE = Path(__file__).parent
SIZES = {"hidden_size": 32, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 32, "vocab_size": 128}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
config = transformers.Qwen2MoeConfig(num_experts=2, num_experts_per_tok=2, **SIZES)
config.save_pretrained(HERE)

# That release took a head or a router inside one of PEFT's wrappers for any other layer.
for mode, wrapped in (
    ("train", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    ("inference", {"target_modules": ["lm_head", "shared_expert_gate"]}),
):
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, init_lora_weights=False, **wrapped)
    model = fp8bridge.prepare(peft.get_peft_model(transformers.Qwen2MoeForCausalLM(config), lora).eval(), mode=mode)
    fp8bridge.save(model, HERE / mode)
    with torch.no_grad():
        saved = {"state": model.state_dict(), "logits": model(tokens(2, 5)).logits, "wrapped": wrapped}
    torch.save(saved | {"converted": fp8bridge.report(model).converted}, HERE / mode / "state.pt")
