// The fixed rule, and a kernel for each stage of the rules that share counts. A large batch is cut
// into spans, a block each, and a span's tokens are numbered on from where the earlier ones end.
#include "balance/route/gpu/launch.h"
#include "balance/route/gpu/shared_rule.cuh"
#include "balance/route/gpu/tokens.cuh"
#include "balance/solve/split.h"
#include "device/gpu.h"
#include "device/ptx.cuh"

constexpr int THREADS = 512;
constexpr int FIXED_THREADS = 128;
constexpr int MOST_SPANS = 64;
static_assert(MOST_SPANS <= EPF_ROUTE_MAX_BLOCKS, "a row of the scratch memory for each span");

// A thread for each choice. K is padded to a power of two, which spares a division.
static __global__ void __launch_bounds__(FIXED_THREADS)
    route_fixed(const __grid_constant__ epf_rule_call call, int column_bits) {
    prefetch_table(&call);
    grid_dependency_wait();
    launch_dependents();
    const epf_balancer_call &ids = call.ids;
    int64_t at = (int64_t)blockIdx.x * FIXED_THREADS + threadIdx.x, token = at >> column_bits;
    int k = (int)(at - (token << column_bits));
    if (token >= ids.tokens || k >= ids.topk)
        return;
    int64_t id = epf_load_id(ids.ids, ids.ids_dtype, token * ids.ids_stride + k);
    int64_t real_tokens = epf_real_tokens(&ids);
    epf_fixed_step step = epf_judge_step(&call, real_tokens);
    id = token < real_tokens ? id : EPF_NO_EXPERT;
    bool chooses = is_expert(ids, id);
    epf_store_id(ids.slots, ids.ids_dtype, token * ids.slots_stride + k,
                 chooses ? epf_fixed_slot(&call, step, (int)id, token)
                         : epf_slot_of_other_id(&ids, id));
    if (chooses)
        add_load(ids, (int)id, 1);
}

struct span_sizes {
    int tokens; // a whole number of tiles
    unsigned reciprocal;
};

EPF_DEVICE token_span span_of_block(const epf_balancer_call &ids, span_sizes sizes) {
    int first = blockIdx.x * sizes.tokens;
    return open_span(ids, first, min(first + sizes.tokens, (int)ids.tokens), sizes.reciprocal);
}

// [spans][E]
EPF_DEVICE int32_t *span_counts(const epf_rule_call &call) {
    return (int32_t *)call.scratch + EPF_MAX_POSTED_IDS;
}

static int span_bytes(int experts) {
    return experts * (int)(sizeof(uint4) + sizeof(int32_t));
}

// `call.own` starts as zeros.
static __global__ void __launch_bounds__(THREADS)
    count_spans(const __grid_constant__ epf_rule_call call, span_sizes sizes) {
    int experts = call.ids.experts;
    uint4 *maps = (uint4 *)rule_shared_memory();
    int32_t *totals = (int32_t *)(maps + experts);
    token_span span = span_of_block(call.ids, sizes);
    EPF_FOR_EACH (expert, experts) {
        maps[expert] = {};
        totals[expert] = 0;
    }
    epf_barrier();
    count_span(call.ids, span, maps, totals);
    EPF_FOR_EACH (expert, experts) {
        span_counts(call)[blockIdx.x * experts + expert] = totals[expert];
        atomicAdd(&call.own[expert], totals[expert]);
        add_load(call.ids, expert, totals[expert]);
    }
}

static __global__ void __launch_bounds__(THREADS, 1)
    solve_split(const __grid_constant__ epf_rule_call call) {
    prefetch_table(&call);
    grid_dependency_wait();
    launch_dependents();
    epf_replica_table table;
    epf_solve_args args;
    open_solver(&call, &table, &args);
    epf_split_phases(&args, EPF_SPLIT_ROUNDS);
    close_solver(&call, &args);
}

static __global__ void __launch_bounds__(THREADS, 1)
    solve_decode(const __grid_constant__ epf_rule_call call) {
    prefetch_table(&call);
    grid_dependency_wait();
    launch_dependents();
    epf_replica_table table;
    epf_solve_args args;
    solver_memory memory = lay_out_solver(&call, rule_shared_memory());
    matching_memory matching = lay_out_matching(&call, memory.workspace);
    bool can_match = call.table.header->can_match & !epf_any_rank_is_masked(&call);
    lane_experts movable = open_matching(&call, matching, memory.slot_rows);
    open_solver(&call, &table, &args);
    solve_shared(&call, &args, matching, movable, can_match, true);
    close_solver(&call, &args);
}

static __global__ void __launch_bounds__(THREADS)
    map_spans(const __grid_constant__ epf_rule_call call, span_sizes sizes) {
    grid_dependency_wait();
    launch_dependents();
    int experts = call.ids.experts;
    uint4 *maps = (uint4 *)rule_shared_memory();
    int32_t *positions = (int32_t *)(maps + experts);
    token_span span = span_of_block(call.ids, sizes);
    EPF_FOR_EACH (expert, experts) {
        int32_t position = call.earlier[expert];
#pragma unroll 8
        for (int earlier = 0; earlier < (int)blockIdx.x; earlier++)
            position += span_counts(call)[earlier * experts + expert];
        maps[expert] = {};
        positions[expert] = position;
    }
    epf_barrier();
    map_span(call, span, maps, positions, call.slot_rows);
}

static epf_launch_config config_of(int64_t blocks, int threads, int shared_bytes, bool pdl) {
    epf_launch_config config = {blocks, threads, shared_bytes};
    config.pdl = pdl;
    return config;
}

epf_status epf_route_fixed_cuda(const epf_rule_call *call, epf_stream stream) {
    int column_bits = 0;
    while (1 << column_bits < call->ids.topk)
        column_bits++;
    int64_t blocks = epf_div_up(call->ids.tokens << column_bits, FIXED_THREADS);
    return launch_kernel("the fixed choice of replicas", route_fixed,
                         config_of(blocks, FIXED_THREADS, 0, call->ids.pdl), stream, *call,
                         column_bits);
}

template <typename KERNEL>
static epf_status launch_spans(const char *name, KERNEL *kernel, const epf_rule_call *call,
                               bool pdl, epf_stream stream) {
    int64_t tiles = epf_div_up(call->ids.tokens, TILE_TOKENS);
    span_sizes sizes = {(int)epf_div_up(tiles, MOST_SPANS) * TILE_TOKENS,
                        reciprocal_of_topk(call->ids.topk)};
    int64_t blocks = epf_div_up(call->ids.tokens, sizes.tokens);
    return launch_kernel(name, kernel,
                         config_of(blocks, THREADS, span_bytes(call->ids.experts), pdl), stream,
                         *call, sizes);
}

epf_status epf_count_tokens_cuda(const epf_rule_call *call, epf_stream stream) {
    EPF_TRY(epf_gpu_fill(call->own, 0, (size_t)call->ids.experts * sizeof *call->own, stream));
    if (call->ids.tokens == 0)
        return EPF_OK;
    return launch_spans("the count of each expert's tokens", count_spans, call, false, stream);
}

epf_status epf_solve_step_cuda(const epf_rule_call *call, epf_stream stream) {
    return launch_kernel("the balance of a step",
                         call->rule == EPF_RULE_SPLIT ? solve_split : solve_decode,
                         config_of(1, THREADS, solver_bytes(call), call->ids.pdl), stream, *call);
}

epf_status epf_map_tokens_cuda(const epf_rule_call *call, epf_stream stream) {
    return launch_spans("the choice of slots", map_spans, call, call->ids.pdl, stream);
}

epf_status epf_rules_cuda_preload(void) {
    const void *kernels[] = {(const void *)route_fixed, (const void *)count_spans,
                             (const void *)solve_split, (const void *)solve_decode,
                             (const void *)map_spans};
    return epf_gpu_preload(
        EPF_KERNEL_LIST(kernels),
        solver_bytes(EPF_MAX_SOLVED_SLOTS, EPF_MAX_SOLVED_SLOTS, EPF_MAX_SOLVED_RANKS));
}
