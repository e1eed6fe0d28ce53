# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Computes a large batch on the GPU, from experts that are uploaded layer by layer.

The GPU has room for one layer, in at least two places. As soon as a piece has been
used, the next layer's piece follows it into its place, so the link never rests:

    uploads   | 5a     | 5b     | 6a     | 6b     | 7a     |
    kernels            |5a|     |5b| attention |6a|     |6b| attention
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from vllm.kernels.gguf import ops
from vllm.kernels.gguf.cuda_moe import Mlp
from vllm.kernels.gguf.panels import PackedWeight
from vllm.transformers_utils.gguf.planning.sharding import share
from vllm.utils.math_utils import cdiv, round_up

_ALIGNMENT = 256


class Piece(NamedTuple):
    """Some experts of one team's share, in host memory."""

    weights: Mlp
    experts: range

    def tensors(self) -> Iterator[torch.Tensor]:
        for weight in self.weights:
            yield from (t for t in (weight.data, weight.factors) if t is not None)

    @property
    def nbytes(self) -> int:
        return sum(round_up(tensor.nbytes, _ALIGNMENT) for tensor in self.tensors())


def _some(weight: PackedWeight, experts: range) -> PackedWeight:
    rows, factors = slice(experts.start, experts.stop), weight.factors
    some = PackedWeight(weight.data[rows], *weight[1:])
    return some.with_factors(None if factors is None else factors[rows])


def pieces_of(shares: Sequence[Mlp]) -> list[Piece]:
    """The largest first, so that each place gets about the same from every layer."""
    pieces = []
    for weights in shares:
        count, cuts = len(weights.gate.data), cdiv(2, len(shares))
        for experts in filter(None, (share(count, i, cuts) for i in range(cuts))):
            pieces.append(Piece(Mlp(*(_some(w, experts) for w in weights)), experts))
    return sorted(pieces, key=lambda piece: -piece.nbytes)


class _Place:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.arrival: Any = torch.cuda.Event()

    def _views(self, piece: Piece) -> Iterator[torch.Tensor]:
        rest = self.memory
        for tensor in piece.tensors():
            yield rest[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            rest = rest[round_up(tensor.nbytes, _ALIGNMENT) :]

    def fill(self, piece: Piece) -> None:
        for view, tensor in zip(self._views(piece), piece.tensors(), strict=True):
            view.copy_(tensor, non_blocking=True)

    def moe(
        self, piece: Piece, x: torch.Tensor, ids: torch.Tensor, scales: torch.Tensor
    ) -> torch.Tensor:
        views = self._views(piece)
        gate, up, down = (
            PackedWeight(next(views), *weight[1:]).with_factors(
                None if weight.factors is None else next(views)
            )
            for weight in piece.weights
        )
        first, stop = piece.experts.start, piece.experts.stop
        own = torch.where((first <= ids) & (ids < stop), ids - first, -1)
        return ops.moe(x, gate, up, down, own, scales)


class Uploads:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream()
        self._places: list[_Place] = []
        self._under_way: Sequence[Piece] = ()

    @property
    def nbytes(self) -> int:
        return sum(len(place.memory) for place in self._places)

    def make_room(self, pieces: Sequence[Piece]) -> None:
        """For each layer, before any graph is captured."""
        for index, piece in enumerate(pieces):
            old = self._places[index : index + 1]
            if not old or len(old[0].memory) < piece.nbytes:
                self._places[index : index + 1] = [_Place(piece.nbytes, self._device)]

    def fill(self, pieces: Sequence[Piece]) -> None:
        """On the current stream."""
        for place, piece in zip(self._places, pieces, strict=False):
            place.fill(piece)

    def _send(self, pieces: Sequence[Piece], places: slice) -> None:
        """Beside the current stream, once its work so far has ended."""
        for place, piece in zip(self._places[places], pieces[places], strict=False):
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                place.fill(piece)
            place.arrival.record(self._stream)

    def moe(
        self,
        pieces: Sequence[Piece],
        later: Sequence[Piece],
        x: torch.Tensor,
        ids: torch.Tensor,
        scales: torch.Tensor,
    ) -> torch.Tensor:
        """`later` are the pieces of the next call, if that is in the same step."""
        # A piecewise graph ends before the next layer, and no stream may outlast it.
        if in_a_graph := torch.cuda.is_current_stream_capturing():
            later = ()
            self.fill(pieces)
        elif self._under_way is not pieces:
            self._send(pieces, slice(None))
        out = None
        for index, (place, piece) in enumerate(zip(self._places, pieces, strict=False)):
            if not in_a_graph:
                torch.cuda.current_stream().wait_event(place.arrival)
            part = place.moe(piece, x, ids, scales)
            self._send(later, slice(index, index + 1))
            out = part if out is None else out.add_(part)
        self._send(later, slice(len(pieces), None))
        self._under_way = later
        return x.new_zeros(x.shape) if out is None else out
