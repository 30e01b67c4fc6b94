"""Loads a model as vLLM's worker does, and runs batches on a paged cache as its runner does."""

import gc
import tempfile

import cpu_platform
import quantizer
import torch

cpu_platform.install()

from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.attention import Attention  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.model_executor.model_loader.reload import inplace  # noqa: E402
from vllm.sequence import IntermediateTensors  # noqa: E402
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata  # noqa: E402

PAGE, PAGES_EACH, SEQUENCES = 4, 4, 3
DEFAULTS = {
    "quantization": "mircuda",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": PAGE * PAGES_EACH,
    "max_num_batched_tokens": quantizer.MAX_TOKENS,
    "max_num_seqs": SEQUENCES,
    "distributed_executor_backend": "mp",
}


def configure(folder, **options):
    return EngineArgs(str(folder), **DEFAULTS | options).create_engine_config()


def join(config, rank=0, meeting=None):
    parallel = config.parallel_config
    if not torch.distributed.is_initialized():
        meeting = meeting or tempfile.mktemp(dir=cpu_platform.scratch.name)
        address = f"file://{meeting}"
        distributed.init_distributed_environment(parallel.world_size, rank, address, rank, "gloo")
    distributed.destroy_model_parallel()
    distributed.initialize_model_parallel(
        parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    )


class Server:
    def __init__(self, folder, rank=0, meeting=None, **options):
        self.config = configure(folder, **options)
        with set_current_vllm_config(self.config):
            join(self.config, rank, meeting)
            gc.freeze()  # or the loader's collections take most of the time
            self.model = get_model(vllm_config=self.config)
        self.attentions = [x for x in self.model.modules() if isinstance(x, Attention)]
        pages = SEQUENCES * PAGES_EACH
        for x in self.attentions:
            cache = torch.zeros(pages + 1, PAGE, x.num_kv_heads, 2 * x.head_size, dtype=x.dtype)
            x.kv_cache = cache.transpose(1, 2)
        order = torch.randperm(pages, generator=torch.Generator().manual_seed(0))
        self.table = 1 + order.int().view(SEQUENCES, -1)
        self.lengths = [0] * SEQUENCES

    @torch.inference_mode()
    def step(self, *new, padding=0):
        """The logits of each sequence's new tokens. Padding is as in a captured batch."""
        counts, ids = [len(x) for x in new], torch.cat(new)
        positions = [torch.arange(n) + old for n, old in zip(counts, self.lengths, strict=False)]
        slots = [self.table[i, x // PAGE] * PAGE + x % PAGE for i, x in enumerate(positions)]
        self.lengths[: len(new)] = [int(x[-1]) + 1 for x in positions]
        slots = torch.cat([*slots, torch.full([padding], -1)])
        metadata = FlashAttentionMetadata(
            num_actual_tokens=len(ids),
            max_query_len=max(counts),
            query_start_loc=torch.tensor([0, *counts] + [0] * padding).cumsum(0).int(),
            max_seq_len=max(self.lengths),
            seq_lens=torch.tensor(self.lengths[: len(new)] + [0] * padding).int(),
            block_table=torch.cat([self.table[: len(new)], self.table[[0] * padding] * 0]),
            slot_mapping=slots,
        )
        names, stale = [x.layer_name for x in self.attentions], torch.arange(padding) + 3
        with set_forward_context(
            dict.fromkeys(names, metadata),
            self.config,
            slot_mapping=dict.fromkeys(names, slots),
            is_padding=slots < 0,
        ):
            hidden = self._forward(torch.cat([ids, stale]), torch.cat([*positions, stale]))
        return (
            None if hidden is None else self.model.compute_logits(hidden[: len(ids)]).split(counts)
        )

    def _forward(self, ids, positions):
        stages, received = distributed.get_pp_group(), None
        if not stages.is_first_rank:
            ids, received = None, IntermediateTensors(stages.recv_object(0))
        output = self.model(input_ids=ids, positions=positions, intermediate_tensors=received)
        return output if stages.is_last_rank else stages.send_object(output.tensors, 1)

    def reload(self, weights=None, folder=None):
        with set_current_vllm_config(self.config):
            inplace.reload_weights(self.config, self.model, weights, folder and str(folder), True)

    def logits(self, ids):
        """Of ids [3, 7], through chunked prompts, mixed batches and padded decoding."""
        steps = [((4, 2), 0), ((1, 2, 4), 1), ((1, 1, 1), 1), ((1, 1, 1), 0)]
        self.lengths, results = [0] * SEQUENCES, [[] for _ in ids]
        for counts, padding in steps:
            new = [x[old : old + n] for x, old, n in zip(ids, self.lengths, counts, strict=False)]
            for result, x in zip(results, self.step(*new, padding=padding) or (), strict=False):
                result.append(x)
        return torch.cat([x for result in results for x in result]) if results[0] else None

    def error(self, twin):
        """Of the worst token's logits, against a model of transformers."""
        ids = torch.randint(3, twin.config.vocab_size, (3, 7), generator=torch.manual_seed(1))
        if (logits := self.logits(ids)) is None:  # before a pipeline's end
            return 0
        expected = [x[:n] for x, n in zip(twin(ids).logits, self.lengths, strict=True)]
        errors = sorted(map(quantizer.error, logits, torch.cat(expected)))
        # Where two experts nearly tie, rounding may pick the other one.
        return errors[-3 if self.config.model_config.is_moe else -1]
