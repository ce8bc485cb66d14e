// Low-latency combine, the send half: each received token's rows are summed into its slot in the
// window of its home (source) rank. Received tokens are assigned to the blocks round-robin.
#ifndef EPF_EXCHANGE_GPU_LL_COMBINE_SEND_CUH
#define EPF_EXCHANGE_GPU_LL_COMBINE_SEND_CUH

#include "exchange/gpu/ll/sums.cuh"

static __shared__ struct {
    uint64_t step_id;
    int parity;
    int received;
} combine_shared;

// For the scales of FP8 rows, by their place in the list. Those that do not fit go as they are
// made.
constexpr int SUM_SCALES_ROOM = 8192;
static __shared__ uint4 sum_scales[SUM_SCALES_ROOM / VECTOR];

template <typename LINK, epf_dtype DTYPE, bool ALIGNED, bool FP8 = false>
struct ll_combine_send {
    LINK link;
    const epf_step *step;
    const epf_sum *sum;
    int warp_tokens; // WARP / K: a copy warp has a lane for each top-k entry of so many tokens

    handshake own;
    // The lane's entry, loaded before it is known that the route holds that token.
    bool lists, exists;
    lane_mask columns; // that have a row here, from the lane's on
    lane_map map;
    unsigned index;
    epf_recv_token recv_token;
    epf_recv_choice recv_choice;
    typename LINK::remote_flag flag;
    uint64_t step_id;
    int closed_at; // the entry's place in the list, if it is the last row of a sum; otherwise -1

    template <warp_role ROLE>
    EPF_MEMBER void run(int warp) {
        run<ROLE>(warp, [] {});
    }

    // `select` follows each load_entries, and may leave tokens out.
    template <warp_role ROLE, typename SELECT>
    EPF_MEMBER void run(int warp, SELECT select) {
        int listed = 0;
        if (ROLE == COPY)
            load_entries(warp * warp_tokens), select();
        if (ROLE == PROTOCOL)
            open();
        block_barrier(); // The list is empty.

        bool ready = ROLE != PROTOCOL || begin();
        if (send_batches<ROLE>(warp, ready, listed, select) && ROLE == PROTOCOL &&
            is_last_block()) {
            put_summaries(link, &own.ctx, NULL);
            signal_summaries(link, &own.ctx, 0, NULL);
        }
    }

    // Goes through the block's tokens, whose first entries are loaded and selected. False, with
    // nothing sent, unless all warps are `ready`.
    template <warp_role ROLE, typename SELECT>
    EPF_MEMBER bool send_batches(int warp, bool ready, int &listed, SELECT select) {
#pragma unroll 1
        for (int first = 0;;) {
            if (ROLE == COPY)
                list_rows(listed);
            if (!block_barrier_and(ready)) // The batch is listed, and the peers' windows are free.
                return false;

            if (ROLE == COPY) {
                listed += write_sums(list.length[0] - listed, warp);
                find_flag();
            }
            block_barrier(); // The sums are written, so their flags may follow them.

            if (ROLE == COPY)
                signal_sums();
            first += COPY_WARPS * warp_tokens;
            if (nth_of_block(first) >= combine_shared.received)
                return true;
            if (ROLE == COPY)
                load_entries(first + warp * warp_tokens), select();
        }
    }

    EPF_MEMBER unsigned nth_of_block(int nth) const {
        return nth * gridDim.x + blockIdx.x;
    }

    // ---- The copy warps ----

    EPF_MEMBER void load_entries(int first) {
        const epf_route *route = &step->route;
        own = {}, map = {}, recv_token = {}, recv_choice = {};
        index = UINT32_MAX;
        lists = nth_of_block(first) < route->max_received;
        if (!lists)
            return;
        map = map_lanes(route->topk);
        if (map.token < warp_tokens)
            index = nth_of_block(first + map.token);
        if (index >= route->max_received)
            return;
        recv_token = route->recv_tokens[index];
        recv_choice = epf_recv_choices_of(route, index)[map.column];
        own.ctx.header = *route->header;
        own.ctx.first_step = epf_own_state(&step->comm)->first_step;
    }

    EPF_MEMBER void leave_token_out() {
        index = UINT32_MAX;
    }

    EPF_MEMBER int64_t slot_offset(int column) const {
        return token_slots_offset(sum, recv_token.token) +
               (int64_t)(sum->invariant ? column : recv_token.ordinal) * sum->wire_bytes;
    }

    EPF_MEMBER int send_slot(int column) const {
        return sum->invariant ? index * step->route.topk + column : index;
    }

    EPF_MEMBER int64_t row_offset() const {
        return link.row_offset(recv_token.source, slot_offset(map.column), send_slot(map.column));
    }

    EPF_MEMBER int gathered_bytes() const {
        return (epf_sum_scales_bytes(sum) + VECTOR - 1) & -VECTOR;
    }

    EPF_MEMBER bool gathers_scales(int at) const {
        return (int64_t)(at + 1) * gathered_bytes() <= SUM_SCALES_ROOM;
    }

    EPF_MEMBER void list_rows(int listed) {
        int topk = step->route.topk;
        columns = 0, closed_at = -1;
        exists = index < own.ctx.header.received &&
                 epf_route_is_filled(&step->route, own.ctx.header, own.ctx.first_step);
        if (!lists)
            return;
        bool once = epf_rows_are_recv_tokens(step);
        bool has_row = exists && (once ? map.column == 0 : recv_choice.row >= 0);
        float weight = sum->weighted && !sum->invariant ? recv_choice.weight : 1.0f;
        if (once && sum->weighted) {
            // Columns that are not local weigh +0, which changes no sum.
            weight = 0.0f;
            FOR_EVERY (column, 0, topk, 1)
                weight += warp_shuffle(recv_choice.weight, lane_id() + column);
        }
        lane_mask lanes = warp_ballot(has_row);
        int at =
            reserve_list_entries(count_lanes(lanes), listed) + count_lanes(lanes & lanes_below());
        columns = (lanes & token_lanes(map, topk)) >> lane_id();
        if (!has_row)
            return;
        bool closes = sum->invariant || columns == 1;
        const char *row = epf_row(sum->input, once ? (int)index : recv_choice.row);
        closed_at = closes ? at : -1;
        list.rows[at] = {row, weight, closes ? recv_token.source : -1};
        list.offsets[at] = row_offset();
        // A broken group's row indices may be anything, and that is not known yet.
        if (ALIGNED && at >= LIST_BATCH && (once || recv_choice.row < step->route.rows))
            prefetch_to_l2(row, sum->row_bytes);
    }

    // An invariant row goes home alone, as a sum that starts at -0, which changes no bit of it.
    EPF_MEMBER int write_sums(int count, int warp) const {
        char *window = epf_combine_rows_of(&step->comm, combine_shared.parity);
        auto store = [&](const list_total<DTYPE> *total, int home, int at, int offset) {
            char *row = link.row_buffer(home, window, list.offsets[at]);
            if constexpr (FP8)
                store_total_as_fp8(total, row,
                                   gathers_scales(at) ? (char *)sum_scales + at * gathered_bytes()
                                                      : row + epf_sum_scales_offset(sum),
                                   offset, sum->row_bytes);
            else
                store_total<ALIGNED>(total, row, offset, sum->row_bytes);
        };
        sum_list<DTYPE, plain_part<DTYPE, ALIGNED>>(sum, count, sum->invariant ? -0.0f : 0.0f, warp,
                                                    COPY_WARPS, store);
        return count;
    }

    // One flag covers all of this rank's rows for a token, in the invariant mode too.
    EPF_MEMBER void find_flag() {
        step_id = combine_shared.step_id;
        flag = {};
        if (exists)
            flag = link.find_flag(recv_token.source,
                                  epf_combine_flag_of(&step->comm, combine_shared.parity,
                                                      recv_token.token, recv_token.ordinal));
    }

    EPF_MEMBER void send_scales() const {
        char *window = epf_combine_rows_of(&step->comm, combine_shared.parity), *to = NULL;
        if (closed_at >= 0 && gathers_scales(closed_at))
            to = link.row_buffer(recv_token.source, window, row_offset()) +
                 epf_sum_scales_offset(sum);
        send_gathered_scales(to, (const char *)sum_scales, closed_at * gathered_bytes(),
                             gathered_bytes());
    }

    EPF_MEMBER void signal_sums() const {
        if constexpr (FP8)
            send_scales();
        auto puts = [&] {
            char *window = epf_combine_rows_of(&step->comm, combine_shared.parity);
            FOR_SET_LANES (column, sum->invariant ? columns : 1)
                link.put_row(recv_token.source, window, slot_offset(column), send_slot(column),
                             epf_sum_sent_bytes(sum, FP8));
        };
        if (exists && map.column == 0) {
            release_fence();
            link.put_signal(flag, step_id, puts);
        }
        warp_sync();
    }

    // ---- The protocol warp ----

    EPF_MEMBER void open() {
        own = load_handshake(step, counter_cell(step, step->counter_cell));
        clear_list();
    }

    EPF_MEMBER bool begin() {
        bool ready = begin_send_half(link, &own);
        if (lane_id() == 0)
            combine_shared = {own.ctx.counter.step, epf_counter_parity(own.ctx.counter),
                              epf_has_routing(&own.ctx) ? own.ctx.header.received : 0};
        return ready;
    }
};

// The send half of results in place, for one block. They come from kernels that have completed, so
// the summaries tell the peers that all are there.
template <typename LINK>
struct ll_results_ready {
    LINK link;
    const epf_step *step;

    template <warp_role ROLE>
    EPF_MEMBER void run(int) {
        if (ROLE != PROTOCOL)
            return;
        handshake own = load_handshake(step, counter_cell(step, step->counter_cell));
        if (!begin_send_half(link, &own))
            return;
        put_summaries(link, &own.ctx, NULL);
        signal_summaries(link, &own.ctx, 0, NULL);
    }
};

#endif
