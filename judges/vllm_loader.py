"""Loads folders into vLLM's own model classes, and says what was left over. It runs in vLLM's environment.

    python vllm_loader.py FOLDER...

No engine starts and no kernel runs, so it judges names, shapes and dtypes. It prints a line of JSON for each folder.
"""

import contextlib
import json
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}

import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

SECONDS_FOR_A_FOLDER = 120


def pretend_to_have_kernels():
    """Has vLLM build its layers as on a card that runs every FP8 scheme."""
    get_quantization_config("compressed-tensors")._check_scheme_supported = mock.Mock(return_value=True)
    for module in [each for name, each in sys.modules.items() if name.startswith("vllm.") and "quantization" in name]:
        for name in [name for name in vars(module) if "fp8" in name]:
            if name.startswith("init_") and name.endswith("_linear_kernel"):
                setattr(module, name, mock.MagicMock())
            if name.startswith("select_") and name.endswith("_moe_backend"):
                setattr(module, name, mock.Mock(return_value=(mock.MagicMock(), mock.MagicMock())))
    for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_fast", "gelu_new", "gelu_quick"):
        if not hasattr(torch.ops._C, name):
            setattr(torch.ops._C, name, mock.Mock())
    torch.cuda.Event = mock.MagicMock
    with_triton = mock.patch("vllm.triton_utils.HAS_TRITON", True)
    current_platform.check_and_update_config = with_triton(current_platform.check_and_update_config)


class Reads(TorchDispatchMode):
    """Notes which of a file's tensors are never read, and which FP8 codes are copied into float parameters."""

    def __init__(self, tensors):
        super().__init__()
        self.keys = {each.untyped_storage().data_ptr(): key for key, each in tensors.items() if each.numel()}
        self.unread, self.as_floats = set(self.keys.values()), set()

    def key_of(self, tensor):
        return self.keys.get(tensor.untyped_storage().data_ptr())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.unread -= {self.key_of(each) for each in tree_leaves(args) if isinstance(each, torch.Tensor)}
        copies_codes = op is torch.ops.aten.copy_.default and getattr(args[1], "dtype", None) == torch.float8_e4m3fn
        if copies_codes and args[0].itemsize > 1:
            self.as_floats.add(self.key_of(args[1]) or "a joined weight")
        return op(*args, **kwargs or {})


def verdict(folder, store):
    needs_own_cache = json.loads((folder / "config.json").read_text())["model_type"] == "deepseek_v4"
    config = EngineArgs(
        str(folder),
        dtype="bfloat16",
        kv_cache_dtype="auto" if needs_own_cache else "bfloat16",
        max_model_len=32,
        enforce_eager=True,
        skip_tokenizer_init=True,
        distributed_executor_backend="uni",
    ).create_engine_config()
    files = sorted(folder.glob("*.safetensors"))
    tensors = {key: each.clone() for file in files for key, each in load_file(file).items()}
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        model = initialize_model(config)
        marked = {name for name, each in model.named_parameters() if each.is_floating_point() and not each.is_meta}
        for name in marked:
            model.get_parameter(name).data.fill_(torch.nan)
        with Reads(tensors) as reads:
            model.load_weights(iter(tensors.items()))
    unfilled = [name for name, each in model.named_parameters() if name in marked and each.float().isnan().any()]
    return {"unread": sorted(reads.unread), "unfilled": unfilled, "read as floats": sorted(reads.as_floats)}


def verdict_in_a_fork(folder):
    """A model leaves global state behind, and vLLM takes too long to import it again for each."""
    with tempfile.TemporaryDirectory() as work:
        result = Path(work, "result.json")
        result.write_text(json.dumps({"error": "the process died"}))
        if not (child := os.fork()):
            signal.alarm(SECONDS_FOR_A_FOLDER)
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    found = verdict(folder, Path(work, "store"))
            except Exception as error:
                traceback.print_exc()
                found = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
            result.write_text(json.dumps(found))
            os._exit(0)
        os.waitpid(child, 0)
        return result.read_text()


def import_class(folder):
    """Imports a folder's class before the fork, for the other folders of its family. A fork reports any failure."""
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    with contextlib.suppress(Exception), contextlib.redirect_stdout(sys.stderr):
        registry.ModelRegistry.models[architecture].load_model_cls()


if __name__ == "__main__":
    registry._run_in_subprocess = lambda inspect: inspect()
    pretend_to_have_kernels()
    for folder in map(Path, sys.argv[1:] or (line.strip() for line in sys.stdin)):
        import_class(folder)
        print(verdict_in_a_fork(folder), flush=True)
