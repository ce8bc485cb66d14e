// A step's problem in one block's shared memory: the live replicas, and all ranks' rows.
#ifndef EPF_BALANCE_ROUTE_GPU_SOLVER_CUH
#define EPF_BALANCE_ROUTE_GPU_SOLVER_CUH

#include "balance/route/rule_call.h"
#include "balance/solve/internal.h"
#include "balance/solve/phases.h"
#include "device/ptx.cuh"

struct solver_memory {
    int32_t *workspace; // first, so that it is as aligned as the memory
    int32_t *first, *slot, *rank, *live;
    int32_t *rows, *slot_rows;
};

EPF_INLINE int workspace_words(int experts, int ranks) {
    return EPF_SOLVE_RANK_ARRAYS * ranks + EPF_SOLVE_EXPERT_ARRAYS * experts;
}

// A multiple of 16.
EPF_INLINE int solver_bytes(int experts, int slots, int ranks) {
    int words = workspace_words(experts, ranks) + 2 * experts + 1 + 3 * slots + ranks;
    return (words + 3) / 4 * 16;
}

EPF_INLINE int solver_bytes(const epf_rule_call *call) {
    return solver_bytes(call->ids.experts, call->ids.slot_count, call->ranks);
}

EPF_DEVICE char *rule_shared_memory() {
    extern __shared__ uint4 rule_shared_vectors[];
    return (char *)rule_shared_vectors;
}

EPF_DEVICE solver_memory lay_out_solver(const epf_rule_call *call, char *shared) {
    int experts = call->ids.experts, slots = call->ids.slot_count;
    int32_t *words = (int32_t *)shared;
    solver_memory memory;
    memory.workspace = epf_take_words(&words, workspace_words(experts, call->ranks));
    memory.first = epf_take_words(&words, experts + 1);
    memory.slot = epf_take_words(&words, slots);
    memory.rank = epf_take_words(&words, slots);
    memory.live = epf_take_words(&words, call->ranks);
    memory.rows = epf_take_words(&words, experts);
    memory.slot_rows = epf_take_words(&words, slots);
    return memory;
}

// A layer's weights have pushed its table out of the cache. Only a hint, so it may precede the wait
// for the previous kernel.
EPF_DEVICE void prefetch_table(const epf_rule_call *call) {
    constexpr int LINE_BYTES = 128;
    const char *line = (const char *)call->table.movable + threadIdx.x * LINE_BYTES;
    if (line < (const char *)(call->table.rank + call->ids.slot_count))
        prefetch_line_to_l2(line);
}

// Gives the number of live ranks.
EPF_DEVICE int list_live_replicas(const epf_rule_call *call, const solver_memory &memory) {
    const epf_rule_table *all = &call->table;
    int experts = call->ids.experts, live_ranks = 0;
    EPF_FOR_EACH (rank, call->ranks)
        memory.live[rank] = epf_rank_is_live(call, rank);
    epf_barrier();
    EPF_FOR_EACH (expert, experts) {
        int count = 0;
#pragma unroll 1
        for (int replica = all->first[expert]; replica < all->first[expert + 1]; replica++)
            count += memory.live[all->rank[replica]];
        memory.first[expert] = count;
    }
    epf_barrier();
#pragma unroll 1
    for (int base = 0, listed = 0; warp_id() == 0 && base <= experts; base += WARP) {
        int expert = base + lane_id(), count = expert < experts ? memory.first[expert] : 0;
        int end = listed + warp_inclusive_sum(count);
        if (expert <= experts)
            memory.first[expert] = end - count;
        listed = warp_shuffle(end, WARP - 1);
    }
    epf_barrier();
    EPF_FOR_EACH (expert, experts) {
        int listed = memory.first[expert];
#pragma unroll 1
        for (int replica = all->first[expert]; replica < all->first[expert + 1]; replica++) {
            if (memory.live[all->rank[replica]]) {
                memory.slot[listed] = all->slot[replica];
                memory.rank[listed++] = all->rank[replica];
            }
        }
    }
#pragma unroll 1
    for (int rank = 0; rank < call->ranks; rank++)
        live_ranks += memory.live[rank];
    return live_ranks;
}

// A barrier must follow.
EPF_DEVICE epf_replica_table load_table(const epf_rule_call *call, const solver_memory &memory,
                                        bool masks) {
    int experts = call->ids.experts, slots = call->ids.slot_count, live_ranks = call->ranks;
    if (masks) {
        live_ranks = list_live_replicas(call, memory);
    } else {
        // In one loop, the three arrays share their trip to memory.
        EPF_FOR_EACH (at, max(slots, experts + 1)) {
            int32_t first = call->table.first[min(at, experts)];
            int32_t slot = call->table.slot[min(at, slots - 1)];
            int32_t rank = call->table.rank[min(at, slots - 1)];
            if (at <= experts)
                memory.first[at] = first;
            if (at < slots) {
                memory.slot[at] = slot;
                memory.rank[at] = rank;
            }
        }
        epf_fill_shared(memory.live, call->ranks, 1);
    }
    return {experts,      slots,       call->ranks, live_ranks,
            memory.first, memory.slot, memory.rank, memory.live};
}

struct summed_rows {
    int32_t all, earlier;
};

template <int IN_FLIGHT>
EPF_DEVICE summed_rows sum_in_batches(const int32_t *counts, int stride, int sources, int earlier) {
    summed_rows sums = {};
#pragma unroll 1
    for (; sources > 0; sources -= IN_FLIGHT, earlier -= IN_FLIGHT, counts += IN_FLIGHT * stride) {
        int32_t loaded[IN_FLIGHT];
#pragma unroll
        for (int load = 0; load < IN_FLIGHT; load++)
            loaded[load] = load < sources ? counts[load * stride] : 0;
#pragma unroll
        for (int load = 0; load < IN_FLIGHT; load++) {
            sums.all += loaded[load];
            sums.earlier += load < earlier ? loaded[load] : 0;
        }
    }
    return sums;
}

// `counts` points to the expert's count from rank 0, and the other ranks' are `stride` apart. Up to
// 32 ranks take one trip to memory, and few take few instructions.
EPF_DEVICE summed_rows sum_over_ranks(const epf_rule_call *call, const int32_t *counts,
                                      int stride) {
    int sources = call->ranks, earlier = call->rank;
    if (call->ranks_alike > 1) {
        sources /= call->ranks_alike;
        earlier /= call->ranks_alike;
        stride *= call->ranks_alike;
    }
    return sources <= 8 ? sum_in_batches<8>(counts, stride, sources, earlier)
                        : sum_in_batches<32>(counts, stride, sources, earlier);
}

EPF_DEVICE epf_solve_args solve_args_of(const epf_replica_table *table,
                                        const solver_memory &memory) {
    return {table, memory.rows, 0, memory.workspace, memory.slot_rows, 0, 0, 0};
}

// Sums the gathered counts, and writes the call's `earlier`. It ends in a barrier.
EPF_DEVICE void open_solver(const epf_rule_call *call, epf_replica_table *table,
                            epf_solve_args *args) {
    solver_memory memory = lay_out_solver(call, rule_shared_memory());
    bool masks = epf_any_rank_is_masked(call);
    EPF_FOR_EACH (expert, call->ids.experts) {
        summed_rows sums = sum_over_ranks(call, call->gathered + expert, call->ids.experts);
        memory.rows[expert] = sums.all;
        call->earlier[expert] = sums.earlier;
    }
    *table = load_table(call, memory, masks);
    *args = solve_args_of(table, memory);
    epf_barrier();
}

EPF_DEVICE void close_solver(const epf_rule_call *call, const epf_solve_args *args) {
    epf_barrier();
    EPF_FOR_EACH (slot, call->ids.slot_count)
        call->slot_rows[slot] = args->slot_rows[slot];
}

#endif
