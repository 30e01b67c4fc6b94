"""The kernels around a peer's products: those of glue.cu."""

from pathlib import Path
from typing import Any

import torch
from launcher import Launcher
from measure import GPU, random_values
from torch import Tensor
from torch.nn.functional import rms_norm, silu
from torch.testing import assert_close

GLUE = Path(__file__).with_name("glue.cu")
VECTOR, THREADS = 8, 128


class Glue:
    def __init__(self, config: dict[str, Any], chained: bool) -> None:
        self.config = config
        self.kernels = {
            name: Launcher(GLUE, name, chained)
            for name in ("add_and_normalize", "activate", "score", "choose")
        }

    def add_and_normalize(
        self, residual: Tensor, updates: Tensor, weights: Tensor, norm_weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The residual plus the weighted rows of the updates, and the same normalized."""
        outputs = torch.empty_like(residual), torch.empty_like(residual)
        inputs = (residual, updates, weights, len(updates), norm_weight)
        self.kernels["add_and_normalize"](
            1, residual.numel() // VECTOR, *inputs, self.config["rms_norm_eps"], *outputs
        )
        return outputs

    def activate(self, joined: Tensor) -> Tensor:
        rows, width = len(joined), joined.shape[1] // 2
        output = joined.new_empty(rows, width)
        blocks = -(-output.numel() // (VECTOR * THREADS))
        self.kernels["activate"](blocks, THREADS, joined, rows, width // VECTOR, output)
        return output

    def route(self, inputs: Tensor, router: Tensor) -> tuple[Tensor, Tensor]:
        """The slots' experts and weights."""
        experts, top_k = len(router), self.config["num_experts_per_tok"]
        scores, weights = (inputs.new_empty(x, dtype=torch.float32) for x in (experts, top_k))
        ids = inputs.new_empty(top_k, dtype=torch.int32)
        self.kernels["score"](experts, inputs.numel() // VECTOR, inputs, router, scores)
        self.kernels["choose"](1, experts, scores, top_k, ids, weights)
        return ids, weights

    def check(self) -> None:
        hidden = self.config["hidden_size"]
        residual, updates, scale = (random_values(rows, hidden) * 50 for rows in (1, 9, 1))
        weights, router = torch.rand(9, device=GPU), random_values(64, hidden)
        # Chained kernels read weights before they wait.
        torch.cuda.synchronize()

        def compare(output: Tensor, expected: Tensor) -> None:
            assert_close(output.float(), expected, rtol=1e-2, atol=1e-3)

        total, normalized = self.add_and_normalize(residual, updates, weights, scale)
        expected = residual + (weights[:, None] * updates).sum(0)
        compare(total, expected)
        compare(normalized, rms_norm(expected, [hidden], eps=self.config["rms_norm_eps"]) * scale)
        gate, up = updates.float().chunk(2, dim=1)
        compare(self.activate(updates), silu(gate) * up)
        if "num_experts" in self.config:
            ids, weights = self.route(residual, router)
            scores = (router.float() * residual).sum(1)
            best = scores.topk(len(ids)).values
            compare(scores[ids], best)
            compare(weights, best.softmax(0))
