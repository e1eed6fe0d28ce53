# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Trains the example model on dialogues.txt, and writes it as tiny-glm5.gguf.

A paragraph there is a line of questions, split by bars, and a line that answers them.
The model learns them by heart. Training takes about a quarter of an hour on two cores.
"""

import argparse
import json
import random
from pathlib import Path

import gguf
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as Type
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from examples import tiny_glm as shape
from vllm.transformers_utils.gguf.tokenizers.pre_tokenizers import PRE_TOKENIZERS

FOLDER = Path(__file__).parent
MODEL = FOLDER / "tiny-glm5.gguf"
SPECIAL = [
    "<|endoftext|>",
    "[gMASK]",
    "<sop>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
]
TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
BATCH, LENGTH = 8, 96

Dialogue = tuple[list[str], str]


def read_dialogues() -> list[Dialogue]:
    paragraphs = (FOLDER / "dialogues.txt").read_text("utf-8").strip().split("\n\n")
    pairs = (paragraph.split("\n") for paragraph in paragraphs)
    return [(questions.split(" | "), answer) for questions, answer in pairs]


def train_tokenizer(dialogues: list[Dialogue]) -> Tokenizer:
    (pattern,) = PRE_TOKENIZERS["glm4"].patterns
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=alphabet, show_progress=False
    )
    texts = [text for questions, answer in dialogues for text in (*questions, answer)]
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def _conversation(dialogues: list[Dialogue], tokenizer: Tokenizer) -> list[int]:
    ids = tokenizer.encode("[gMASK]<sop><|user|>").ids
    while len(ids) < LENGTH + 2:
        questions, answer = random.choice(dialogues)
        question = random.choice(questions)
        question = random.choice([question, question, question.lower(), question[:-1]])
        ids += tokenizer.encode(f"{question}<|assistant|>{answer}<|user|>").ids
    return ids[: LENGTH + 2]


def train(dialogues: list[Dialogue], tokenizer: Tokenizer, steps: int) -> shape.TinyGlm:
    model = shape.TinyGlm(tokenizer.get_vocab_size())
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, total_steps=steps, pct_start=0.05, cycle_momentum=False
    )
    for step in range(steps):
        ids = torch.tensor([_conversation(dialogues, tokenizer) for _ in range(BATCH)])
        logits, drafts, index_loss = model(ids[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:-1].flatten())
        draft_loss = F.cross_entropy(drafts.flatten(0, 1), ids[:, 2:].flatten())
        optimizer.zero_grad()
        (loss + 0.5 * draft_loss + 0.1 * index_loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(
                f"step {step}: loss {loss.item():.3f}, drafts {draft_loss.item():.3f}"
            )
    return model


def _add_settings(writer: gguf.GGUFWriter) -> None:
    writer.add_name("Tiny GLM-5")
    writer.add_block_count(shape.LAYERS + 1)
    writer.add_nextn_predict_layers(1)
    writer.add_leading_dense_block_count(shape.DENSE_LAYERS)
    writer.add_context_length(4096)
    writer.add_embedding_length(shape.HIDDEN)
    writer.add_feed_forward_length(shape.DENSE_WIDTH)
    writer.add_layer_norm_rms_eps(shape.EPSILON)
    writer.add_head_count(shape.HEADS)
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(shape.Q_LORA)
    writer.add_kv_lora_rank(shape.KV_LORA)
    writer.add_key_length(shape.KV_LORA + shape.ROPE)
    writer.add_value_length(shape.KV_LORA)
    writer.add_key_length_mla(shape.NOPE + shape.ROPE)
    writer.add_value_length_mla(shape.VALUE)
    writer.add_rope_dimension_count(shape.ROPE)
    writer.add_rope_freq_base(shape.THETA)
    writer.add_indexer_head_count(shape.INDEX_HEADS)
    writer.add_indexer_key_length(shape.INDEX_WIDTH)
    writer.add_indexer_top_k(shape.TOP_K)
    writer.add_expert_count(shape.EXPERTS)
    writer.add_expert_used_count(shape.EXPERTS_USED)
    writer.add_expert_shared_count(1)
    writer.add_expert_group_count(1)
    writer.add_expert_group_used_count(1)
    writer.add_expert_feed_forward_length(shape.EXPERT_WIDTH)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    writer.add_expert_weights_scale(shape.ROUTED_SCALE)
    writer.add_expert_weights_norm(True)


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    tokens = [tokenizer.id_to_token(i) for i in range(tokenizer.get_vocab_size())]
    control, normal = gguf.TokenType.CONTROL, gguf.TokenType.NORMAL
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("glm4")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [control if token in SPECIAL else normal for token in tokens]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokens.index("[gMASK]"))
    writer.add_eos_token_id(tokens.index("<|endoftext|>"))
    writer.add_eot_token_id(tokens.index("<|user|>"))
    writer.add_chat_template(TEMPLATE)


def _type_of(name: str, weight: torch.Tensor) -> Type:
    if weight.ndim == 1 or "ffn_gate_inp" in name:
        return Type.F32
    return Type.Q4_0 if "_exps" in name else Type.Q8_0


def write(path: Path, model: shape.TinyGlm, tokenizer: Tokenizer) -> None:
    writer = gguf.GGUFWriter(path, "glm-dsa")
    _add_settings(writer)
    _add_tokenizer(writer, tokenizer)
    for name, weight in model.state_dict().items():
        kind = _type_of(name, weight)
        writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--out", type=Path, default=MODEL)
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    dialogues = read_dialogues()
    tokenizer = train_tokenizer(dialogues)
    write(args.out, train(dialogues, tokenizer, args.steps), tokenizer)
    print(f"{args.out}: {args.out.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
