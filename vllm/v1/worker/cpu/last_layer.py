# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finishes the last layer only for the tokens whose logits are needed.

After its attention, that layer writes to no cache, and no token reads another's state.
This works through torch's hooks, so it serves every architecture's layer.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

_AFTER_ATTENTION = ("self_attn.o_proj", "mlp", "block_sparse_moe")


def has_hooks(model: nn.Module) -> bool:
    """Whoever has put them there expects to see every step and every token."""
    return any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@contextlib.contextmanager
def only_for_rows(
    modules: Sequence[nn.Module], rows: torch.Tensor, tokens: int
) -> Iterator[None]:
    """Meanwhile, each module computes only these rows, and gives zeros for the rest."""

    def narrow(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return inputs[0][rows], *inputs[1:]

    def widen(module: nn.Module, inputs: tuple[Any, ...], result: Any) -> Any:
        # A linear layer may return its bias too.
        few, *rest = result if isinstance(result, tuple) else (result,)
        out = few.new_zeros(tokens, few.shape[1]).index_copy_(0, rows, few)
        return (out, *rest) if rest else out

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(narrow))
            hooks.enter_context(module.register_forward_hook(widen))
        yield


def skip_unsampled_tokens(runner: Any) -> None:
    """Turns this on for a `CpuOnlyRunner` whose model is loaded."""
    layers = getattr(getattr(runner.model, "model", None), "layers", None)
    if isinstance(layers, nn.ModuleList) and runner.is_last_pp_rank:
        named = layers[-1].named_modules()
        runner.last_modules = [m for name, m in named if name in _AFTER_ATTENTION]
