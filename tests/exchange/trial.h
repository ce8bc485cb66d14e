// A trial is one routing's way through dispatch, combine and their backward passes, with all that
// the reference expects of it. Every value follows from the shape's seeds, so each rank works out
// its own expectations, and a trial's calls need no wait on the host between them.
#ifndef EPF_TESTS_EXCHANGE_TRIAL_H
#define EPF_TESTS_EXCHANGE_TRIAL_H

#include "arrays.h"
#include "reference/exchange.h"
#include "support/device.h"

// Rank r has tokens[r % TOKEN_COUNTS].
#define TOKEN_COUNTS 8

typedef enum id_spread {
    SPREAD_EVEN,
    SPREAD_SPARSE,     // most choices are empty
    SPREAD_ONE_RANK,   // every token goes to one rank
    SPREAD_ONE_EXPERT, // every choice does
    SPREAD_IDLE_RANK   // one rank gets nothing
} id_spread;

typedef enum row_spacing {
    SPACING_DENSE,
    SPACING_STRIDED,  // by multiples of 16 bytes
    SPACING_UNALIGNED // on some ranks and arrays
} row_spacing;

typedef enum row_placement {
    PLACE_ORDINARY,
    PLACE_ARENA,
    PLACE_MIXED // each rank and array its own way
} row_placement;

typedef enum receipt_fields {
    RECEIPT_ALL,
    RECEIPT_SOME,
    RECEIPT_NONE
} receipt_fields;

// The same on every rank.
typedef struct test_shape {
    uint64_t seed;      // of ids and weights
    uint64_t row_seed;  // of rows
    uint64_t form_seed; // of what each rank decides for itself: strides, placement, options

    epf_regime regime;
    epf_layout layout;
    int32_t topk, alignment, sms;
    int64_t tokens[TOKEN_COUNTS];
    int64_t capacity; // 0: the least that fits, and up to `slack` more
    int32_t slack;
    id_spread spread;
    const int64_t *ids;   // optional, [tokens][topk]: every rank's, in place of drawn ones
    const float *weights; // likewise
    bool map, wide_ids, bad_ids, unit_weights;
    int32_t statistics;
    receipt_fields receipt;
    row_spacing spacing;
    row_placement placement;

    epf_dtype dtype;
    int64_t hidden;
    epf_quantization quantization;
    epf_dtype scale_dtype; // of scales that come with the rows
    int32_t scale_count;
    bool column_major;
    bool wild; // rows hold huge, tiny and non-finite values, and blocks of zeros

    epf_dtype sum_dtype; // EPF_DTYPE_NONE: experts return what they got, in the same array
    epf_reduction reduction;
    bool unweighted, late_weights, identity, topk_order, fp8_combine;
    unsigned addends; // a bit for each

    bool cached; // the handle already holds the routing
    bool measures, prepares, halves, returns_weights, backward, plain_copies;
    bool one_launch;       // on most ranks
    bool in_place;         // then `sum_dtype` is set, and the case calls trial_verify_in_place
    bool results_in_place; // and then trial_write_in_place
    bool last_rank_masked; // its experts give zeros
    bool frozen_last_rank; // in backward, it wants no optional gradient
} test_shape;

// ---- shapes.c ----

// Dense bf16 rows with nothing special, `tokens` on every rank, and seeds from me.random.
test_shape plain_shape(int64_t tokens, int32_t topk, int64_t hidden);
void set_tokens(test_shape *shape, int64_t tokens);
int64_t tokens_of(const test_shape *shape, int rank);

epf_group_config draw_config(void);
// Anything that the team allows, with about `elements` in the rows that a rank receives.
test_shape draw_shape(const test_team *team, epf_regime regime, int64_t elements);
// Draws the rows' format and the reduction anew.
void draw_rows(const test_team *team, test_shape *shape);
// A capacity that holds any routing of the shape.
int64_t ample_capacity(const test_team *team, const test_shape *shape);

void announce(const test_team *team, const test_shape *shape);

// ---- values.c ----

typedef enum row_content {
    CONTENT_ROUTING,
    CONTENT_STATISTICS,
    CONTENT_INPUT,
    CONTENT_SCALES,
    CONTENT_RESULT,
    CONTENT_LATE_WEIGHTS,
    CONTENT_IDENTITY,
    CONTENT_ADDEND,
    CONTENT_HOME_GRADIENT,
    CONTENT_ROW_GRADIENT,
    CONTENT_WEIGHT_GRADIENT,
    CONTENT_FORM
} row_content;

// The start of a random sequence that any rank can repeat.
uint64_t sequence_of(uint64_t seed, row_content content, reference_origin origin);
void make_row(const test_shape *shape, row_content content, reference_origin origin,
              epf_dtype dtype, int64_t count, void *row);
// One rank's ids and weights, [tokens][topk].
void make_routing(const test_team *team, const test_shape *shape, int rank, int64_t *ids,
                  float *weights);

// ---- trial*.c ----

typedef struct test_trial {
    test_team *team;
    test_shape shape;
    array_set arrays;
    uint64_t form_random;
    int64_t tokens, rows;
    bool drops_ids;

    reference_exchange reference;
    reference_routing *routings;
    reference_origin *origins;

    epf_handle handle;
    epf_routing routing;
    epf_receipt receipt;
    epf_dispatch_args dispatch;
    epf_combine_args combine;
    epf_combine_backward_args combine_backward;
    epf_dispatch_backward_args dispatch_backward;

    test_array *handle_memory, *ids, *weights, *expert_counts, *source_counts, *row_weights;
    test_array *input, *received, *scales, *slots, *results, *output, *returned_weights;
    int first_receipt_array, first_sum_array;
} test_trial;

// Builds the arguments and expectations, and uploads the arrays. Local.
test_trial *trial_new(test_team *team, const test_shape *shape);
// Other ids, weights and rows in the same memory. The shape must have a fixed capacity.
void trial_redraw(test_trial *trial);
// Local. Reports what differs, from `role` on.
void trial_verify(const test_trial *trial, array_role role);
// Local, between dispatch and combine: waits for the stream, and checks the rows in the window.
void trial_verify_in_place(const test_trial *trial);
// Next, it writes the experts' results over them.
void trial_write_in_place(const test_trial *trial);
void trial_free(test_trial *trial);

// Collective, with no wait on the host but in `measures`. Errors go to team_note.
void trial_dispatch(test_trial *trial);
void trial_combine(test_trial *trial);
void trial_backward(test_trial *trial);
void trial_calls(test_trial *trial); // all three
void trial_dispatch_send(test_trial *trial);
void trial_combine_send(test_trial *trial);
void trial_receive(test_trial *trial);

// Collective: lets the ranks start together, makes the calls and checks all that came of them.
void trial_run(test_trial *trial);
// Settles the team and checks the trial, whose calls have been made.
void trial_conclude(test_trial *trial);
// A whole trial, from trial_new to trial_free.
void try_shape(test_team *team, const test_shape *shape);

// A trial's calls, `layers` times over, in a CUDA graph. The CPU makes them anew at each replay.
typedef struct recording {
    test_trial *trial;
    int layers;
    device_graph *graph;
} recording;

// The first and the last are collective.
recording record(test_trial *trial, int layers);
void replay(const recording *recorded);
void forget(const recording *recorded);

// Expects what a failed call leaves: zero counts, or a zero output, and nothing out of bounds.
void trial_want_failed_dispatch(test_trial *trial);
void trial_want_failed_combine(test_trial *trial);

// For the trial's own files.

// This rank's own draw.
int64_t trial_draw(test_trial *trial, int64_t low, int64_t high);
test_array *trial_dense(test_trial *trial, const char *name, array_role role, epf_dtype dtype,
                        int64_t rows, int64_t columns);
// Spaced and placed as the shape says.
test_array *trial_matrix(test_trial *trial, const char *name, array_role role, epf_dtype dtype,
                         int64_t rows, int64_t columns);
// Inputs that hold `content` for each own token, or for each row that came.
test_array *trial_token_rows(test_trial *trial, const char *name, row_content content, int column,
                             epf_dtype dtype, int64_t columns);
test_array *trial_received_rows(test_trial *trial, const char *name, row_content content,
                                epf_dtype dtype);
// Gives reference_sum the rows that the ranks hold of `content`.
typedef struct row_source {
    const test_shape *shape;
    row_content content;
    epf_dtype dtype;
} row_source;
const void *row_from_source(void *source, int rank, int64_t row, reference_origin origin,
                            void *scratch);
row_source trial_results(const test_trial *trial);

void stage_routing(test_trial *trial);
void free_routing(test_trial *trial);
void stage_dispatch(test_trial *trial);
void stage_combine(test_trial *trial);
void stage_backward(test_trial *trial);

#endif
