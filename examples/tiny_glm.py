# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""GLM-5 in plain torch, small enough to train on a CPU.

Modules are named after their GGUF tensors, so the state dict is nearly the file.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS, DENSE_LAYERS = 3, 1
HIDDEN, DENSE_WIDTH = 256, 512
EXPERTS, EXPERTS_USED, EXPERT_WIDTH, ROUTED_SCALE = 8, 2, 256, 2.5
HEADS, Q_LORA, KV_LORA, NOPE, ROPE, VALUE = 8, 64, 512, 32, 64, 32
INDEX_HEADS, INDEX_WIDTH, TOP_K = 32, 128, 32
THETA, EPSILON = 1e6, 1e-5


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def _stack(count: int, rows: int, columns: int) -> nn.ParameterDict:
    weight = torch.randn(count, rows, columns) * (3 * columns) ** -0.5
    return nn.ParameterDict({"weight": weight})


def _rotate(x: Tensor) -> Tensor:
    """Interleaved RoPE on the first ROPE values of [batch, tokens, heads, width]."""
    angles = torch.arange(x.shape[1])[:, None] * THETA ** -(
        torch.arange(0, ROPE, 2) / ROPE
    )
    turns = torch.polar(torch.ones_like(angles), angles)[:, None]
    pairs = torch.view_as_complex(x[..., :ROPE].unflatten(-1, (-1, 2)).contiguous())
    return torch.cat([torch.view_as_real(pairs * turns).flatten(-2), x[..., ROPE:]], -1)


def _gated(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T


class Indexer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn_q_b = _linear(Q_LORA, INDEX_HEADS * INDEX_WIDTH)
        self.attn_k = _linear(HIDDEN, INDEX_WIDTH)
        self.k_norm = nn.LayerNorm(INDEX_WIDTH, eps=1e-6)
        self.proj = _linear(HIDDEN, INDEX_HEADS)

    def forward(self, x: Tensor, q_latent: Tensor) -> Tensor:
        q = _rotate(self.attn_q_b(q_latent).unflatten(-1, (INDEX_HEADS, -1)))
        k = _rotate(self.k_norm(self.attn_k(x))[:, :, None])[:, :, 0]
        products = torch.einsum("bthd,bsd->bths", q, k).relu()
        scores = torch.einsum("bths,bth->bts", products, self.proj(x))
        return scores * (INDEX_HEADS * INDEX_WIDTH) ** -0.5


class Block(nn.Module):
    def __init__(self, dense: bool) -> None:
        super().__init__()
        self.attn_norm = nn.RMSNorm(HIDDEN, EPSILON)
        self.attn_q_a = _linear(HIDDEN, Q_LORA)
        self.attn_q_a_norm = nn.RMSNorm(Q_LORA, EPSILON)
        self.attn_q_b = _linear(Q_LORA, HEADS * (NOPE + ROPE))
        self.attn_kv_a_mqa = _linear(HIDDEN, KV_LORA + ROPE)
        self.attn_kv_a_norm = nn.RMSNorm(KV_LORA, EPSILON)
        self.attn_k_b = _stack(HEADS, KV_LORA, NOPE)
        self.attn_k_b.weight.data *= (NOPE / KV_LORA) ** 0.5
        self.attn_v_b = _stack(HEADS, VALUE, KV_LORA)
        self.attn_output = _linear(HEADS * VALUE, HIDDEN)
        self.indexer = Indexer()
        self.ffn_norm = nn.RMSNorm(HIDDEN, EPSILON)
        self.dense = dense
        self.suffix, width = ("", DENSE_WIDTH) if dense else ("_shexp", EXPERT_WIDTH)
        self.add_module(f"ffn_gate{self.suffix}", _linear(HIDDEN, width))
        self.add_module(f"ffn_up{self.suffix}", _linear(HIDDEN, width))
        self.add_module(f"ffn_down{self.suffix}", _linear(width, HIDDEN))
        if not dense:
            self.ffn_gate_inp = _linear(HIDDEN, EXPERTS)
            self.exp_probs_b = nn.ParameterDict({"bias": torch.zeros(EXPERTS)})
            self.ffn_gate_exps = _stack(EXPERTS, EXPERT_WIDTH, HIDDEN)
            self.ffn_up_exps = _stack(EXPERTS, EXPERT_WIDTH, HIDDEN)
            self.ffn_down_exps = _stack(EXPERTS, HIDDEN, EXPERT_WIDTH)

    def attend(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and a loss that teaches the indexer where attention looks."""
        q_latent = self.attn_q_a_norm(self.attn_q_a(x))
        q = self.attn_q_b(q_latent).unflatten(-1, (HEADS, -1))
        latent, k_rope = self.attn_kv_a_mqa(x).split([KV_LORA, ROPE], -1)
        latent = self.attn_kv_a_norm(latent)
        k = torch.einsum("bsl,hln->bshn", latent, self.attn_k_b.weight)
        v = torch.einsum("bsl,hvl->bshv", latent, self.attn_v_b.weight)
        logits = torch.einsum("bthn,bshn->bhts", q[..., :NOPE], k) + torch.einsum(
            "bthr,bsr->bhts",
            _rotate(q[..., NOPE:]),
            _rotate(k_rope[:, :, None])[:, :, 0],
        )
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        logits = (logits * (NOPE + ROPE) ** -0.5).masked_fill(future, -1e9)

        scores = self.indexer(x.detach(), q_latent.detach()).masked_fill(future, -1e9)
        wanted = logits.detach().softmax(-1).mean(1)
        loss = -(wanted * scores.log_softmax(-1)).sum(-1).mean()
        dropped = scores < scores.topk(min(TOP_K, x.shape[1])).values[..., -1:]
        weights = logits.masked_fill(dropped[:, None], -1e9).softmax(-1)
        return self.attn_output(
            torch.einsum("bhts,bshv->bthv", weights, v).flatten(2)
        ), loss

    def _weights(self, suffix: str) -> list[Tensor]:
        return [
            self.get_parameter(f"ffn_{n}{suffix}.weight")
            for n in ("gate", "up", "down")
        ]

    def route(self, x: Tensor) -> Tensor:
        affinity = self.ffn_gate_inp(x).sigmoid()
        chosen = (affinity + self.exp_probs_b.bias).topk(EXPERTS_USED).indices
        scales = F.normalize(affinity.gather(1, chosen), p=1) * ROUTED_SCALE
        if self.training:  # the bias steers tokens toward idle experts
            load = chosen.flatten().bincount(minlength=EXPERTS).float()
            self.exp_probs_b.bias.data += 1e-3 * (load.mean() - load).sign()
        out = torch.zeros_like(x)
        for expert, weights in enumerate(zip(*self._weights("_exps"), strict=True)):
            token, choice = (chosen == expert).nonzero(as_tuple=True)
            result = _gated(x[token], *weights) * scales[token, choice, None]
            out = out.index_add(0, token, result)
        return out

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        attended, loss = self.attend(self.attn_norm(x))
        x = x + attended
        normed = self.ffn_norm(x)
        x = x + _gated(normed, *self._weights(self.suffix))
        return x if self.dense else x + self.route(normed.flatten(0, 1)).view_as(
            x
        ), loss


class DraftBlock(Block):
    def __init__(self) -> None:
        super().__init__(dense=False)
        norms = ("enorm", "hnorm", "shared_head_norm")
        self.nextn = nn.ModuleDict(
            {name: nn.RMSNorm(HIDDEN, EPSILON) for name in norms}
        )
        self.nextn["eh_proj"] = _linear(2 * HIDDEN, HIDDEN)

    def draft(self, hidden: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        following = F.pad(following[:, 1:], (0, 0, 1, 0))  # vLLM zeroes position 0
        both = [self.nextn["enorm"](following), self.nextn["hnorm"](hidden)]
        x, loss = self(self.nextn["eh_proj"](torch.cat(both, -1)))
        return self.nextn["shared_head_norm"](x), loss


class TinyGlm(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.token_embd = nn.Embedding(vocabulary, HIDDEN)
        blocks = [Block(dense=layer < DENSE_LAYERS) for layer in range(LAYERS)]
        self.parts = blocks, DraftBlock()
        self.blk = nn.ModuleList([*blocks, self.parts[1]])
        self.output_norm = nn.RMSNorm(HIDDEN, EPSILON)
        self.output = _linear(HIDDEN, vocabulary)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits for the next token and the one after it, and the indexers' loss."""
        embedded = self.token_embd(ids)
        x, losses = embedded[:, :-1], []
        blocks, draft_block = self.parts
        for block in blocks:
            x, loss = block(x)
            losses.append(loss)
        x = self.output_norm(x)
        drafted, loss = draft_block.draft(x, embedded[:, 1:])
        return self.output(x), self.output(drafted), sum(losses, loss)
