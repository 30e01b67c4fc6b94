"""vLLM's whole engine on the mock driver, with Triton's interpreter for the runner's kernels.

It patches PyTorch and Triton, so test_engine.py starts a process for it.
"""

# ruff: noqa: E402
from contextlib import nullcontext

import emulation
import torch
from triton.runtime import interpreter

emulation.install()

import cpu_platform
import vllm.platforms

vllm.platforms.current_platform = cpu_platform.Platform()

import vllm.v1.worker.cpu.shm  # streams, events and pinned memory, as in vLLM's CPU build

# isort: split
import serving
from vllm.v1.worker import gpu_worker


def index_by_item(_, tensor, scope):
    """The interpreter's own conversion fails with NumPy 2.4."""
    scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))


emulation.after(interpreter, "_patch_lang_tensor", index_by_item)
torch.accelerator.empty_host_cache = lambda: None
cpu_platform.Platform.get_current_memory_usage = classmethod(lambda *_: 0)
cpu_platform.Platform.manual_seed_all = classmethod(lambda *_: None)
cpu_platform.Platform.num_compute_units = classmethod(lambda *_: 2)


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        serving.join(self.vllm_config)
        gpu_worker.init_workspace_manager(self.device, 1)
        self.model_runner = self._make_model_runner()

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()

    def load_model(self, **_):
        with serving.set_current_vllm_config(self.vllm_config):
            self.model_runner.load_model()

    def determine_available_memory(self):
        return 1 << 20

    def compile_or_warm_up_model(self):
        return gpu_worker.CompilationTimes(language_model=0, encoder=0)


def start(folder, **options):
    """In float16, as the interpreter compares bfloat16 as integers."""
    own = {"worker_cls": f"{__name__}.Worker", "distributed_executor_backend": "uni"}
    own |= {"dtype": "float16", "max_model_len": 64, "enable_prefix_caching": False}
    return vllm.LLM(str(folder), **serving.DEFAULTS | own | options)
