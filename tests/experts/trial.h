// A stack of experts, and checked calls of epf_feed_forward on it.
//
// Every input row is drawn from a small pool, so the slow reference runs once for each expert and
// pooled row. Every later result of that pair, in any call, must have the bits of the first.
#ifndef EPF_TESTS_EXPERTS_TRIAL_H
#define EPF_TESTS_EXPERTS_TRIAL_H

#include "reference/experts.h"

#define POOL_ROWS 11

// The kernels that a call takes. The CPU has only the first.
enum {
    PATH_DEFAULT,
    PATH_MMA,
    PATHS
};

extern bool path_is_tested[PATHS];

typedef struct trial {
    epf_experts host, device;
    epf_stream stream;
    uint64_t seed;
    char *pool;          // [POOL_ROWS + 1, H]; the last row has a NaN
    double **wanted;     // [L] of [POOL_ROWS, H], or NULL until needed
    char *first[PATHS];  // [L, POOL_ROWS, H]: each pair's first result
    bool *seen[PATHS];   // [L, POOL_ROWS]
    int failures[PATHS]; // so that a broken path does not flood the output
} trial;

typedef enum row_layout {
    DENSE,  // no gaps, and no `expert_counts`
    GAPS,   // a few unused rows before each expert, and after the last
    PADDED, // the same room for each expert
} row_layout;

typedef enum input_form {
    UNQUANTIZED,
    ROW_MAJOR_SCALES,
    COLUMN_MAJOR_SCALES,
    PER_EXPERT_SCALES, // padded only
} input_form;

typedef struct call_shape {
    const int32_t *counts; // [L]
    row_layout layout;
    input_form form;
    int spare_rows; // unused ones at the end
    int cut_rows;   // `rows` ends this far before the last expert's rows do
    int sms;
    bool strided, in_place;
    bool reversed;    // the stack holds the experts in the opposite order
    bool nan_rows;    // some rows have a NaN
    bool wild_ranges; // offsets and counts are random, so only the guards are checked
    bool replayed;    // CUDA: a graph of the call, first launched with other counts
} call_shape;

trial trial_create(epf_experts shape, bool biased, uint64_t seed);
void trial_destroy(trial *t);

// Makes the call on each path. A failure is printed and counted, and the program goes on.
void trial_call(trial *t, call_shape shape);

// Holds the results so far to the unrounded model: their mean error is printed, and is below
// `bound`.
void trial_compare_with_model(trial *t, double bound);

// Prints the largest errors, and returns the number of failures.
int trial_summary(void);

#endif
