// What the files of `epflow-bench copies` share.
#ifndef EPF_BENCH_COPIES_H
#define EPF_BENCH_COPIES_H

#include <epflow/core.h>

typedef struct copies_options {
    epf_backend backend;
    int link;
    int64_t ranks, slots, tokens, topk, spare_slots, copy_cost, expert_kib;
} copies_options;

void time_copier_calls(const copies_options *options);

#endif
