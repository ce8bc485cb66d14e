// The flags by which ranks synchronise, for both back ends. docs/architecture.md explains them.
//
// Every collective operation is a step, with a number that all ranks share. LL stands for low
// latency and HT for high throughput. A rank writes flags into its peers' segments and polls only
// its own; a flag's "owner" is the rank whose segment holds it. All orderings named here are at
// system scope.
#ifndef EPF_GROUP_PROTOCOL_H
#define EPF_GROUP_PROTOCOL_H

#include "core/common.h"

// Summaries, counts and statistics are kept in a ring, indexed by step.
#define EPF_RING 4
// Buffers of a high-throughput channel. A rank sends round i only after it has received round i -
// 2, which every peer sent after receiving round i - 4: so four need no acknowledgements.
#define EPF_ROUND_BUFFERS 4
#define EPF_MAX_CHANNELS 256
#define EPF_OPEN_CALLS 2

typedef enum epf_step_kind {
    EPF_STEP_LL_DISPATCH,
    EPF_STEP_LL_COMBINE,
    EPF_STEP_MEASURE,
    EPF_STEP_HT_PREPARE,
    EPF_STEP_HT_DISPATCH,
    EPF_STEP_HT_COMBINE
} epf_step_kind;

// ---- The step counter: private to a rank, and in device memory so that graphs replay ----

typedef struct __attribute__((aligned(16))) epf_step_counter {
    uint64_t step;     // the latest one begun
    uint32_t history;  // a byte for each recent step, latest lowest: 1 + its window, or 0 for none
    uint32_t parities; // bit k: which of its two windows the next LL step of kind k uses
} epf_step_counter;

EPF_INLINE epf_step_counter epf_counter_advance(epf_step_counter counter, epf_step_kind kind) {
    counter.step++;
    counter.history <<= 8;
    if (kind <= EPF_STEP_LL_COMBINE) {
        counter.history |= 1u + 2u * kind + ((counter.parities >> kind) & 1u);
        counter.parities ^= 1u << kind;
    }
    return counter;
}

// Which of its kind's two windows the latest step uses.
EPF_INLINE int epf_counter_parity(epf_step_counter counter) {
    return (int)(~counter.history & 1u);
}

// The step that every peer must have finished before the latest one may write to it: the last to
// use the same window or the same entry of the ring.
EPF_INLINE uint64_t epf_counter_prerequisite(epf_step_counter counter) {
    uint32_t window = counter.history & 0xffu;
    if (window && ((counter.history >> 16) & 0xffu) == window)
        return counter.step - 2;
    if (window && counter.history >> 24 == window)
        return counter.step - 3;
    return counter.step - EPF_RING;
}

// ---- Progress: one for each peer ----

typedef struct epf_progress {
    // The peer reads nothing of this step or an earlier one any more. It writes this after those
    // reads have completed; the owner acquires it before writing over their data.
    uint64_t finished;
    // The latest step that the peer refused, which has no summary. The peer releases it. The owner,
    // waiting for a summary, acquires it, and polls the summary once more before giving up.
    uint64_t refused;
} epf_progress;

// ---- Summaries: the header that each rank sends every peer in a step ----

// Where a rank keeps a high-throughput step's rows, if peers may write or read them there with no
// staging copy. Offsets are from the start of its segment, and all strides are in bytes.
typedef struct epf_zero_copy {
    int64_t rows; // 0: no zero-copy, so use the window
    int64_t row_stride;
    int64_t scales;
    int64_t scale_row_stride;
    int64_t scale_column_stride;
    int64_t scale_expert_stride;
    int64_t expert_rows;
} epf_zero_copy;

// One for each peer and step in the ring. The peer writes it once, and releases `flag` last, after
// its counts, statistics and descriptor; the owner acquires `flag`. The other two words carry the
// step's low bits themselves, so all three can be polled at once.
typedef struct __attribute__((aligned(32))) epf_summary {
    uint64_t flag;      // epf_summary_flag
    uint64_t signature; // epf_with_step(epf_signature)
    uint64_t detail; // epf_with_step: T in a step that routes, else the step that filled the handle
    epf_zero_copy zero_copy;
} epf_summary;

#define EPF_STEP_SHIFT 48
#define EPF_VALUE_MASK ((UINT64_C(1) << EPF_STEP_SHIFT) - 1)
// The `detail` of a rank whose handle holds no routing. It sends no rows, and the step fails.
#define EPF_NO_ROUTING EPF_VALUE_MASK

// A handle's step as a `detail`: one bit short, so that no step reads as EPF_NO_ROUTING.
EPF_INLINE uint64_t epf_handle_detail(uint64_t step) {
    return step & EPF_VALUE_MASK >> 1;
}

EPF_INLINE uint64_t epf_with_step(uint64_t step, uint64_t value) {
    return step << EPF_STEP_SHIFT | (value & EPF_VALUE_MASK);
}

// Bit 31 tells a written word from fresh memory when the step's low half wraps to zero.
EPF_INLINE uint64_t epf_summary_flag(uint64_t step, int32_t tokens_for_owner) {
    return step << 32 | 0x80000000u | (uint32_t)tokens_for_owner;
}

EPF_INLINE bool epf_summary_is_ready(uint64_t word, uint64_t step) {
    return word >> 31 == epf_summary_flag(step, 0) >> 31;
}

EPF_INLINE int32_t epf_summary_tokens(uint64_t word) {
    return (int32_t)(word & 0x7fffffffu);
}

// A signature is all that ranks must agree on in a step: the window's parity in bit 0, the kind
// above it, the dtype above that, and a hash of sizes, modes and the handle's tag in the rest.
#define EPF_SIGNATURE_KIND_SHIFT 1
#define EPF_SIGNATURE_DTYPE_SHIFT 4
#define EPF_SIGNATURE_HASH_SHIFT 8

EPF_INLINE uint64_t epf_signature(uint64_t call_signature, epf_step_counter counter) {
    return call_signature | (uint64_t)epf_counter_parity(counter);
}

// ---- Round flags: one for each channel and peer ----

// The peer's channel releases it after the writes of a round, and after all reads of the rounds
// that it has received; the owner's same channel acquires it. A peer is at most two rounds ahead.
EPF_INLINE uint64_t epf_round_word(uint64_t step, int64_t round) {
    return step << 24 | ((uint64_t)(round + 1) & 0xffffffu);
}

EPF_INLINE bool epf_round_reached(uint64_t word, uint64_t step, int64_t round) {
    uint64_t wanted = epf_round_word(step, round);
    return word >> 24 == wanted >> 24 && ((word - wanted) & 0xffffffu) < EPF_ROUND_BUFFERS;
}

// ---- Token metadata: what travels beside a token, to each rank that it goes to ----

typedef struct epf_token_meta {
    int32_t token;
    int32_t position; // among the source's tokens for this rank
    int32_t ordinal;  // of this rank, among those that the token goes to
} epf_token_meta;

// K of them follow each epf_token_meta, one for each top-k entry.
typedef struct epf_topk_meta {
    int32_t expert; // local to the receiver, or -1
    int32_t index;  // among the source's choices of that expert
    float weight;
} epf_topk_meta;

EPF_INLINE int64_t epf_meta_bytes(int topk) {
    return (int64_t)(sizeof(epf_token_meta) + (size_t)topk * sizeof(epf_topk_meta));
}

// Precedes a source's token metadata in a round of prepare.
typedef struct epf_meta_batch {
    int32_t count;
    int32_t overflowed; // the source has too little room for what it is to receive
} epf_meta_batch;

#endif
