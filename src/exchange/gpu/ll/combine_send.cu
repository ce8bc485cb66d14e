// Low-latency combine, the send half: each received token's rows are summed into its slot in the
// window of its home (source) rank. Received tokens are assigned to the blocks round-robin.
//
// A first barrier follows the clearing of the list. Each batch of tokens then has two:
// 1. The batch is listed, and the peers may be written to.
// 2. Its sums are written, so their flags may be released.
#include "exchange/gpu/ll/sums.cuh"

static __shared__ struct {
    uint64_t step_id;
    int parity;
    int received;
} shared;

// [R]: the peers' segments.
EPF_DEVICE char **shared_peers() {
    return (char **)dynamic_shared();
}

EPF_DEVICE unsigned block_recv_token(int nth) {
    return nth * gridDim.x + blockIdx.x;
}

// One top-k entry of a received token, loaded before it is known that the route holds that token.
struct loaded_choice {
    epf_recv_token recv_token;
    epf_recv_choice recv_choice;
    epf_route_header header;
    uint64_t first_step;
};

EPF_DEVICE loaded_choice load_recv_choice(const epf_step *step, unsigned index, int column) {
    const epf_route *route = &step->route;
    return {route->recv_tokens[index], route->recv_choices[(int64_t)index * route->topk + column],
            *route->header, own_state(&step->comm)->first_step};
}

// Adds rows to the list. Each warp handles 32 / K received tokens, one lane for each top-k entry.
template <bool ALIGNED>
EPF_DEVICE void list_recv_tokens(const epf_step *step, const epf_sum *sum, lane_map map, int index,
                                 bool exists, const loaded_choice *loaded, int listed) {
    bool once = rows_are_recv_tokens(step);
    bool lists = exists && (once ? map.column == 0 : loaded->recv_choice.row >= 0);
    float weight = sum->weighted && !sum->invariant ? loaded->recv_choice.weight : 1.0f;
    if (once && sum->weighted) {
        // Columns that are not local weigh +0, which changes no sum.
        weight = 0.0f;
        FOR_EVERY (column, 0, step->route.topk, 1)
            weight += warp_shuffle(loaded->recv_choice.weight, lane_id() + column);
    }
    unsigned lanes = warp_ballot(lists);
    int slot = reserve_list_entries(__popc(lanes), listed) + __popc(lanes & lanes_below());
    if (!lists)
        return;
    bool closes = sum->invariant || (lanes & token_lanes(map, step->route.topk)) >> lane_id() == 1;
    const char *row = epf_row(sum->input, once ? index : loaded->recv_choice.row);
    list.rows[slot] = {row, weight, closes ? loaded->recv_token.source : -1};
    list.offsets[slot] =
        token_slots_offset(sum, loaded->recv_token.token) +
        (int64_t)(sum->invariant ? map.column : loaded->recv_token.ordinal) * sum->wire_bytes;
    // A broken group's row indices may be anything, and that is not known yet.
    if (ALIGNED && slot >= LIST_BATCH && (once || loaded->recv_choice.row < step->route.rows))
        prefetch_to_l2(row, sum->row_bytes);
    if (closes)
        count_sent(step, loaded->recv_token.source, sum->row_bytes);
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_DEVICE void run_copy_warp(const epf_step *step, const epf_sum *sum, int warp_recv_tokens,
                              int warp) {
    const epf_comm *comm = &step->comm;
    const epf_route *route = &step->route;
    int first = 0, listed = 0;
    do {
        loaded_choice loaded = {};
        lane_map map = {};
        unsigned index = UINT32_MAX;
        bool lists = block_recv_token(first + warp * warp_recv_tokens) < route->max_received;
        if (lists) {
            map = map_lanes(route->topk);
            if (map.token < warp_recv_tokens)
                index = block_recv_token(first + warp * warp_recv_tokens + map.token);
            if (index < route->max_received)
                loaded = load_recv_choice(step, index, map.column);
        }
        if (first == 0)
            block_barrier();
        bool exists = index < loaded.header.received &&
                      epf_route_is_filled(route, loaded.header, loaded.first_step);
        if (lists)
            list_recv_tokens<ALIGNED>(step, sum, map, (int)index, exists, &loaded, listed);
        if (!block_barrier_and(true))
            return;

        int count = list.length[0] - listed;
        listed += count;
        // An invariant row goes home alone, as a sum that starts at -0, which changes no bit of it.
        sum_list<DTYPE, ALIGNED>(count, shared_peers(),
                                 epf_combine_rows_offset(comm, shared.parity),
                                 sum->invariant ? -0.0f : 0.0f, sum->row_bytes, warp, COPY_WARPS);
        uint64_t *flag = NULL, step_id = shared.step_id;
        if (exists && map.column == 0) {
            flag = row_flag(comm, shared_peers()[loaded.recv_token.source], shared.parity,
                            loaded.recv_token.token, loaded.recv_token.ordinal);
            count_sent(step, loaded.recv_token.source, sizeof *flag);
        }
        block_barrier();
        if (flag) {
            release_fence();
            store_relaxed(flag, step_id);
        }
        warp_sync();
        first += COPY_WARPS * warp_recv_tokens;
    } while (block_recv_token(first) < shared.received);
}

// The warp exits once the first batch is listed, as it has no part in the rest.
EPF_DEVICE void run_protocol_warp(const epf_step *step) {
    const epf_comm *comm = &step->comm;
    step_ctx ctx = load_step_ctx(step, counter_cell(step, step->counter_cell));
    list.length[lane_id()] = 0;
    block_barrier();
    bool ready = begin_send_half(step, &ctx, shared_peers());
    int parity = epf_counter_parity(ctx.counter);
    if (lane_id() == 0)
        shared = {ctx.counter.step, parity, has_routing(step, &ctx) ? ctx.header.received : 0};
    if (block_barrier_and(ready) && is_last_block()) {
        write_summaries(step, &ctx, shared_peers(), NULL);
        release_summaries(comm, ctx.counter.step, shared_peers(), NULL);
    }
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_KERNEL send_sums(int warp_recv_tokens, EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_sum sum) {
    grid_dependency_wait();
    int warp = uniform_warp_id();
    if (warp < COPY_WARPS)
        run_copy_warp<DTYPE, ALIGNED>(&step, &sum, warp_recv_tokens, warp);
    else if (warp == PROTOCOL_WARP)
        run_protocol_warp(&step);
}

static const void *const kernels[][2] = {EPF_FLOAT_FORMS(send_sums)};
const epf_kernel_list epf_ll_combine_send_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_ll_combine_send(const epf_step *step, const epf_sum *sum, epf_stream stream) {
    int warp_recv_tokens = WARP / step->route.topk;
    const void *arguments[] = {&warp_recv_tokens, step, sum};
    return epf_launch_pdl(kernels[epf_form_index(sum->dtype)][sum->aligned], step,
                          step->route.max_received, step->comm.ranks * sizeof(char *), arguments,
                          stream);
}
