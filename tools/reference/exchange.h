// The exchange, done plainly on the host with every rank's inputs in view. Routing is worked out
// once; payloads go a row at a time, so no size needs all rows in memory.
#ifndef EPF_REFERENCE_EXCHANGE_H
#define EPF_REFERENCE_EXCHANGE_H

#include <epflow/exchange.h>

// One rank's choices. An id that is neither an expert nor an identity expert chooses nothing.
typedef struct reference_routing {
    int64_t tokens;
    const int32_t *ids;   // [tokens][topk]
    const float *weights; // [tokens][topk]; NULL: all 1
} reference_routing;

typedef struct reference_exchange {
    // The caller sets these, and keeps the arrays alive.
    int32_t ranks, experts, identity_experts, topk;
    epf_layout layout;
    int32_t alignment;                 // 0: 1
    const reference_routing *routings; // [ranks]
    const int32_t *nodes;              // [ranks], numbered from 0; NULL: all on one
    // High throughput over a network: a token crosses once to each node, and a node sums its ranks'
    // rows before they go home.
    bool relays;

    // reference_exchange_route sets these.
    int64_t *capacities;    // [ranks]: the least that fits. The caller may raise them.
    int32_t *owners;        // [experts]: each one's rank
    int32_t *expert_counts; // [experts]
    int32_t *packed_starts; // [experts]: each one's first row on its rank, if packed
    int32_t *received;      // [ranks]: tokens
    int32_t **indices;      // [ranks][tokens * topk]: a choice's place among its expert's rows
    int32_t **recv_tokens;  // [ranks][tokens * topk]: its token's number on the expert's rank
    int64_t link_rows;      // distinct pairs of a token and another rank, over all ranks
} reference_exchange;

void reference_exchange_route(reference_exchange *exchange);
void reference_exchange_free(reference_exchange *exchange);

// The fewest rows that dispatch can send between nodes, over all ranks.
int64_t reference_network_rows(const reference_exchange *exchange);

// Also right for `rank` equal to the number of ranks, which gives the number of experts.
int32_t reference_first_expert(const reference_exchange *exchange, int rank);
int32_t reference_local_experts(const reference_exchange *exchange, int rank);

// The least capacity on `rank` for any layout, as epf_measure gives it.
int64_t reference_least_capacity(const reference_exchange *exchange, int rank, epf_layout layout);

// The rows of the rank's received array.
int64_t reference_row_count(const reference_exchange *exchange, int rank);

// The rank that a choice of `source` goes to, or -1, and its row there. A choice is t * topk + k.
int reference_rank_of(const reference_exchange *exchange, int source, int64_t choice);
int64_t reference_row_of(const reference_exchange *exchange, int source, int64_t choice);

float reference_weight_of(const reference_exchange *exchange, int source, int64_t choice);
bool reference_is_identity(const reference_exchange *exchange, int source, int64_t choice);

// What stands in a row of the received array.
typedef struct reference_origin {
    int32_t source; // a rank, or one of the two below
    int32_t token;
    int32_t column; // by token, the first local one
} reference_origin;

#define REFERENCE_GAP (-1)    // a zero row, up to the next multiple of the alignment
#define REFERENCE_UNUSED (-2) // past the last row, or past an expert's count

// [reference_row_count], for the caller to free.
reference_origin *reference_origins(const reference_exchange *exchange, int rank);

// Fills the host arrays that `receipt` names, except `statistics`, which is a plain gathering. The
// entries of unused rows are written only by token, as the library writes them.
void reference_receipt(const reference_exchange *exchange, int rank, const epf_receipt *receipt);

// The scales of a quantised row, each of 4 bytes.
int32_t reference_scale_count(epf_quantization quantization, int64_t hidden);

// Quantises one row into `codes` [hidden] and dense `scales` [reference_scale_count].
void reference_quantize(const void *row, epf_dtype dtype, int64_t hidden,
                        epf_quantization quantization, uint8_t *codes, void *scales);

// One token's combine.
typedef struct reference_sum {
    epf_dtype dtype;
    epf_reduction reduction;
    int64_t hidden;
    bool unweighted, topk_order;
    bool fp8; // EPF_COMBINE_FP8
    // Gives row `row` of the experts' results on `rank`, which holds `origin`. It may build the row
    // in `scratch`, which has room for one.
    const void *(*result)(void *context, int rank, int64_t row, reference_origin origin,
                          void *scratch);
    void *context;
    // These are the token's own, and optional.
    const float *weights; // [topk], in place of the routing's
    const void *identity; // [hidden]
    const void *addends[2];
} reference_sum;

// Gives the exact bits of the combined row of `token` on `rank`, in `output` [hidden].
void reference_combine(const reference_exchange *exchange, const reference_sum *sum, int rank,
                       int64_t token, void *output);

// The weight by which a weighted combine multiplies the row that holds `origin` on `rank`.
float reference_row_weight(const reference_exchange *exchange, int rank, reference_origin origin);

// Combine's backward pass, for the token that `sum` describes, whose output has the gradient
// `grad_output` [hidden]. Dispatch's backward pass is an unweighted reference_combine.

// The gradient [hidden] of the row that holds `origin` on `rank`. It does not call `sum->result`.
void reference_row_gradient(const reference_exchange *exchange, const reference_sum *sum, int rank,
                            reference_origin origin, const void *grad_output, void *gradient);

// The gradients of the weights [topk] and of the identity row [hidden] of `token` on `rank`. They
// are summed in double precision, so the library's agree to rounding, not bit for bit.
void reference_home_gradients(const reference_exchange *exchange, const reference_sum *sum,
                              int rank, int64_t token, const void *grad_output, float *grad_weights,
                              void *grad_identity);

// Zeroed memory, for free(). Ends the program if there is none.
void *reference_alloc(int64_t count, size_t bytes_each);

#endif
