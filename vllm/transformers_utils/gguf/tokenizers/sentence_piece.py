# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A SentencePiece vocabulary with scores, as a tokenizer that merges pairs."""

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

_SPACE = "\u2581"
_LONGEST_PIECE = 256  # SentencePiece trains pieces of up to 16 characters


def merges_by_score(ids: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours whose union has the best score.

    Of equal scores it takes the leftmost, so a run of spaces grows from its left.
    """
    ranked = [
        (-scores[index], -cut, index, piece[:cut], piece[cut:])
        for piece, index in ids.items()
        if len(piece) <= _LONGEST_PIECE
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    return [(left, right) for *_, left, right in sorted(ranked)]


def sentence_piece_tokenizer(
    tokens: list[str],
    scores: list[float],
    unknown: str | None,
    leading_space: bool,
    *,
    merges: list[tuple[str, str]] | None = None,
    only_at_start: bool = False,
) -> Tokenizer:
    """`merges` take the place of the scores.

    The leading space also follows each special token, unless `only_at_start`.
    """
    ids = {token: index for index, token in enumerate(tokens)}
    merges = merges or merges_by_score(ids, scores)
    tokenizer = Tokenizer(BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    inward: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    outward = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if leading_space:
        outward.append(decoders.Strip(" ", left=1))
        if only_at_start:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first", False)
        else:
            inward.append(normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence(inward)
    tokenizer.decoder = decoders.Sequence(outward)
    return tokenizer
