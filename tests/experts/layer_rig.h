// One model and one pool of tokens, and ranks that each take a part of both. Ranks are threads; on
// CUDA each has a stream and a share of the SMs.
#ifndef EPF_TESTS_EXPERTS_LAYER_RIG_H
#define EPF_TESTS_EXPERTS_LAYER_RIG_H

#include "group/ranks.h"

enum {
    MOST_RANKS = 3,
    EXPERTS = 7,
    SLOTS = 10, // with a balancer
    TOPK = 3,
    TOKENS = 150, // of all ranks
    HIDDEN = 256,
    LAYER = 1,
    RANK_SMS = 8
};

typedef struct model_shape {
    epf_weight_format format, shared_format;
    epf_dtype dtype; // default bfloat16
    int identity_experts;
    bool shared, addend;
} model_shape;

typedef enum choice_source {
    FROM_LOGITS,
    FROM_IDS,
    FROM_MAP
} choice_source;

typedef struct scenario {
    int ranks;
    int tokens[MOST_RANKS]; // consecutive ones of the pool
    epf_regime regime;
    epf_reduction reduction;
    choice_source source;
    bool balanced, in_place, strided, in_arena, fp8_combine;
    bool all_sms; // the group has no limit
} scenario;

// What the rank functions read. Its arrays are dense, and in host memory.
extern struct layer_rig {
    model_shape shape;
    epf_experts experts, shared;
    char *input, *addend;
    float *logits, weights[TOKENS][TOPK];
    int32_t ids[TOKENS][TOPK];
    double wanted[TOKENS][HIDDEN];
    char *invariant; // each token's first output with the invariant reduction
    bool seen[TOKENS];
    scenario scenario;
} rig;

// Unless it is 0, rank 0 is a node of its own.
extern epf_transport rig_transport;

void rig_create(model_shape shape);
void rig_destroy(void);
// Computes `wanted` again, as if experts from `first_lost` on gave nothing.
void rig_expect_without(int first_lost);
void rig_run(scenario what, rank_function *function);

typedef struct member {
    rank_context *self;
    epf_stream stream;
    epf_group *group;
    epf_group_info info;
    epf_experts experts, shared;
    epf_gate_args gate;
    epf_routing routing;
    epf_layer_args args;
    int first_token;
    void *arrays[16];
    int array_count;
} member;

// Both are collective. Between them nothing may allocate, which on CUDA can wait for a peer's
// waiting kernel; `spare` is 4,096 bytes of zeros for a case's own arrays.
void member_create(rank_context *self, member *m, void **spare);
void member_destroy(member *m);

// Loads the rank's tokens from `first_token` of the pool on, and fills its output with NaN.
void member_load(member *m, int first_token);
// Calls, waits, and gives the call's error or else the group's.
epf_status member_call(member *m, const epf_layer_args *args);
void member_check_output(const member *m);
void member_check_zeros(const member *m);
// Loads, calls and checks.
void member_step(member *m);

#endif
