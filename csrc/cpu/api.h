// SPDX-License-Identifier: Apache-2.0
// SPDX-FileCopyrightText: Copyright contributors to the vLLM project

// The C interface of the CPU kernels. vllm/kernels/common/native.py mirrors it.
//
// An Array may be float32, float16 or bfloat16 unless its comment says otherwise. Plain pointers
// are contiguous unless a stride comes with them. `num_threads` bounds the OpenMP team.
//
// A paged cache is an Array [num_blocks, block_size, width]. A slot numbers its rows through all
// blocks: block * block_size + the row in that block.
#pragma once

#include "arrays.h"
#include "mailbox.h"

enum Status : int32_t { kOk = 0, kUnknownFormat = 1, kOutOfMemory = 2, kNoThreads = 3 };

struct Team;

// Where each token of a batch finds its context in a paged cache.
struct Context {
  const int32_t* requests;     // [num_tokens]: the token's row of the block table
  const int32_t* lengths;      // [num_tokens]: how many tokens it may see, itself included
  const int32_t* block_table;  // [num_requests, max_blocks]: each request's blocks, in order
  int64_t block_table_stride;
};

// How a router picks a token's experts.
struct Routing {
  int64_t top_k;        // how many experts a token gets
  int64_t groups;       // the experts fall into this many groups of equal size
  int64_t groups_used;  // and only those of the best groups may be picked
  int64_t sigmoid;      // whether logits become scores by a sigmoid, and not by a softmax
  int64_t renormalize;  // whether the picked experts' scores are divided by their sum
  double scale;         // a last factor on the weights
};

#pragma GCC visibility push(default)
extern "C" {

// The best level that this processor can run: 0 scalar, 1 AVX2, 2 AVX-512, 3 AVX-512 with VNNI.
int32_t best_vector_level();

// Reorders a file's rows into panels.
//   rows     [16 * num_panels, panel_bytes / 16], with `row_stride` bytes from row to row
//   tail_at  the byte of a file's block at which its tail starts, or -1 if it has none
//   panels   [num_panels, panel_bytes]
Status pack_panels(const uint8_t* rows, int64_t row_stride, int64_t block_bytes, int64_t tail_at,
                   uint8_t* panels, int64_t num_panels, int64_t panel_bytes);

// Multiplies x[:, i] by the transpose of matrix i of each weight. A dense layer has one matrix,
// and attention has one for each head.
//   x        [num_tokens, num_matrices, columns]
//   weights  each [num_matrices, its own rows, columns], in any mix of formats
//   out      [num_tokens, num_matrices, the rows of all weights], with their results side by side
Status packed_matmul(const Array* x, const Packed* weights, int64_t num_weights, const Array* out,
                     int64_t num_threads);

// out[t] = row ids[t] of the weight, or zeros if it has no such row.
//   ids     [num_tokens]
//   weight  [rows, columns]
//   out     [num_tokens, columns]
Status packed_lookup(const int64_t* ids, const Packed* weight, const Array* out,
                     int64_t num_threads);

// out[t] = the sum over j of scales[t, j] * down(silu(gate(x[t])) * up(x[t])), with the matrices
// of expert ids[t, j].
//   x, out   [num_tokens, hidden_size]
//   weights  gate and up, [num_experts, intermediate_size, hidden_size],
//            then down, [num_experts, hidden_size, intermediate_size]
//   ids      [num_tokens, top_k]. An id outside the stack adds nothing
//   scales   [num_tokens, top_k]
Status packed_moe(const Array* x, const Packed* weights, const int32_t* ids, const float* scales,
                  int64_t top_k, const Array* out, int64_t num_threads);

// Starts threads that answer the mailbox's request `number` with `packed_moe`, until `end_team`.
// They may run where the calling thread may.
Status start_team(const Mailbox* mailbox, int64_t number, int64_t num_threads, Team** team);
Status end_team(Team* team);

// out = the RMS norm of x over its last axis, times the weight. With a residual, it is the norm
// of x + residual, and `sum` gets that sum.
//   x, out         [num_tokens, width] or [num_tokens, num_heads, width]
//   residual, sum  as x, or both null
//   weight         [1, width]
Status rms_norm(const Array* x, const Array* residual, const Array* weight, double eps,
                const Array* out, const Array* sum, int64_t num_threads);

// Applies RoPE to the first `rope_width` columns of each head, and copies the others.
//   x, out       [num_tokens, num_heads, width]
//   positions    [num_tokens]: the token's row of `cos_sin`
//   cos_sin      [max_positions, rope_width]: the cosines, then the sines
//   interleaved  whether column 2i rotates with 2i + 1. If not, i does with i + rope_width / 2
Status rope(const Array* x, const int64_t* positions, const Array* cos_sin, int64_t interleaved,
            const Array* out, int64_t num_threads);

// Picks each token's experts, the best first.
//   logits        [num_tokens, num_experts]
//   bias          [num_experts], or null. It changes which experts are picked, not their weights
//   ids, weights  [num_tokens, top_k]: the results
Status route(const Array* logits, const float* bias, const Routing* how, int32_t* ids,
             float* weights);

// Copies rows[t] into the cache's row slots[t], from `column` on.
//   rows   [num_tokens, at most width - column], of the cache's dtype
//   slots  [num_tokens]. A token with a negative slot is skipped
//   cache  [num_blocks, block_size, width]
Status cache_store(const Array* rows, const int64_t* slots, const Array* cache, int64_t column);

// Writes whole rows of an fp8 cache, as cpu/fp8_row.h lays them out.
//   latent  [num_tokens, latent_width]
//   rope    [num_tokens, rope_width]
//   slots   [num_tokens]. A token with a negative slot is skipped
//   cache   bytes [num_blocks, block_size, the size of an fp8 row]
Status cache_store_fp8(const Array* latent, const Array* rope, const int64_t* slots,
                       const Array* cache);

// Prepares the indexer's operands. Queries get RoPE and go to `out`. Keys get a layer norm and
// then RoPE, and go to the cache.
//   q, out        [num_tokens, num_heads, width]
//   k             [num_tokens, width]
//   positions, cos_sin, interleaved  as for `rope`
//   weight, bias  [width], of the layer norm
//   slots         [num_tokens]. A key with a negative slot is not stored
//   cache         [num_blocks, block_size, width]
Status index_store(const Array* q, const Array* k, const int64_t* positions, const Array* cos_sin,
                   const float* weight, const float* bias, double eps, int64_t interleaved,
                   const int64_t* slots, const Array* cache, const Array* out, int64_t num_threads);

// scores[t, p] = the sum over heads h of weights[t, h] * relu(q[t, h] . the key at position p).
//   q        [num_tokens, num_heads, width]
//   weights  [num_tokens, num_heads]
//   cache    [num_blocks, block_size, width]
//   scores   float32 [num_tokens, at least the longest context]. Only positions that a token
//            sees are written, and none if it sees at most `top_k`, since all are then selected
Status index_scores(const Array* q, const Array* weights, const Array* cache,
                    const Context* context, int64_t top_k, const Array* scores,
                    int64_t num_threads);

// Lists the positions of each token's `top_k` best scores. The earliest wins a tie.
//   scores    float32 [num_tokens, at least the longest context over top_k]
//   lengths   [num_tokens]: how many of the token's scores count
//   selected  [num_tokens, top_k]: ascending positions, padded with -1
Status index_top_k(const Array* scores, const int32_t* lengths, int64_t top_k, int32_t* selected,
                   int64_t selected_stride, int64_t num_threads);

// Multi-query attention. A cached row is a latent, which serves as both key and value, and then
// a RoPE key. `scale` multiplies the scores before the softmax.
//   q_latent, out  [num_tokens, num_heads, latent_width]
//   q_rope         [num_tokens, num_heads, rope_width]
//   cache          [num_blocks, block_size, latent_width + rope_width], or bytes of fp8 rows
//   selected       [num_tokens, top_k]: the positions to attend to, of which negative ones are
//                  skipped. If it is null, a token attends to its whole context
//   log_sums       [num_tokens, num_heads]: log2 of softmax's denominator, or kEmptyLogSum. Or null
Status latent_attention(const Array* q_latent, const Array* q_rope, const Array* cache,
                        const Context* context, const int32_t* selected, int64_t selected_stride,
                        int64_t top_k, double scale, const Array* out, float* log_sums,
                        int64_t num_threads);
}
#pragma GCC visibility pop
