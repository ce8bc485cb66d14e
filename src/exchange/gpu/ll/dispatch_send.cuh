// Low-latency dispatch, the send half. A block numbers its tokens' choices, and sends each row and
// its metadata to slot [this rank][position] in the window of every rank that needs it. Blocks that
// share a token each take some of those ranks. The last block also posts the summaries.
#ifndef EPF_EXCHANGE_GPU_LL_DISPATCH_SEND_CUH
#define EPF_EXCHANGE_GPU_LL_DISPATCH_SEND_CUH

#include "exchange/gpu/choices.cuh"
#include "exchange/gpu/fragments.cuh"
#include "exchange/gpu/ll/common.cuh"

// A row of 7,168 elements is one part for each copy warp.
template <epf_dtype FORM>
constexpr int SEND_LOADS = FORM == EPF_FLOAT32 ? 4 : 2;

struct send_plan {
    token_split split;
    int batch_tokens; // WARP / K, so that the index warp has a lane for each top-k entry
    part_iter iter;
    int gathered_bytes; // of a token's scales in `send_shared`; 0: the copy warps send them
};

// With more room, two blocks outgrow 8 KiB of shared memory. An SM would then have to change its
// split between L1 and shared memory before the receive half.
constexpr int SEND_SCALES_ROOM = 512;
constexpr int META_WORDS = 3;
static_assert(sizeof(epf_token_meta) == 4 * META_WORDS && sizeof(epf_topk_meta) == 4 * META_WORDS);
// With fewer, gathering their scales costs more than it saves a link.
constexpr int LEAST_GATHERING_TOKENS = 32;

static inline send_plan plan_send(const epf_step *step, const epf_payload *payload) {
    // Every dtype's part has the same number of elements.
    int parts = payload->quantization
                    ? parts_of_row<EPF_BFLOAT16, SEND_LOADS<EPF_BFLOAT16>>(payload)
                    : parts_of_row<EPF_BYTE, SEND_LOADS<EPF_BYTE>>(payload);
    send_plan plan = {split_tokens(step, (int)epf_min(step->comm.ranks, step->route.topk)),
                      WARP / step->route.topk, plan_iter(COPY_WARPS, parts)};
    int64_t bytes = epf_round_up(payload->scale_count * payload->scale_bytes, VECTOR);
    if (payload->quantization && step->comm.ranks > 1 &&
        step->route.tokens >= LEAST_GATHERING_TOKENS &&
        epf_min(plan.batch_tokens, plan.split.block_tokens) * bytes <= SEND_SCALES_ROOM)
        plan.gathered_bytes = (int)bytes;
    return plan;
}

static __shared__ struct {
    dispatch_window window; // from this rank's first slot on
    bool routed;
    char *rows[WARP]; // where each choice of the batch sends its token's row, or NULL
    epf_token_meta heads[WARP];
    epf_topk_meta entries[WARP]; // with the group's ids
    uint4 scales[SEND_SCALES_ROOM / VECTOR];
} send_shared;

template <typename LINK, epf_dtype FORM, bool ALIGNED>
struct ll_dispatch_send {
    static constexpr int LOADS = SEND_LOADS<FORM>;
    LINK link;
    const epf_step *step;
    const epf_routing *routing;
    const epf_payload *payload;
    const send_plan *plan;

    int first, end; // the block's tokens that are left
    lane_map map;
    handshake own;
    // A copy warp's part of a row, and the earlier blocks' ids that it counts.
    part_iter iter;
    fragment<LOADS> loaded;
    fragment<STORES<FORM, LOADS>> encoded;
    earlier_ids earlier;
    // The lane's top-k entry, in the index warp.
    int token, rank;
    bool sends;
    typename LINK::remote_flag flag;
    uint64_t step_id;
    raw_choice given;
    warp_choice numbered;

    template <warp_role ROLE>
    EPF_MEMBER void run(int warp) {
        first = first_token(plan->split), end = end_token(&step->route, plan->split);
        if (ROLE == COPY)
            load_first_part(warp);
        if (ROLE == INDEX)
            load_choices();
        if (ROLE == PROTOCOL)
            own = load_handshake(step, counter_cell(step, step->counter_cell));
        clear_histogram(&step->comm, histogram());
        block_barrier(); // The histogram is clear.

        if (ROLE == COPY && counts_earlier(warp))
            count_earlier(step, routing, map, COPY_WARPS, warp * plan->batch_tokens, first, earlier,
                          histogram());
        if (ROLE == INDEX)
            number_within_batch();
        bool ready = ROLE != PROTOCOL || begin();
        // The histogram holds all earlier tokens, and the peers' windows are free.
        auto ready_barrier = [&] { return block_barrier_and(ready); };

        // In a small batch a row loads long before its destinations are known, so it is quantised
        // before that barrier. In a large one, waiting for it there would hold up the index warp.
        bool early = ROLE == COPY && plan->split.sharing > 0;
        if (!early && !ready_barrier())
            return;
        if (ROLE == COPY)
            encode();
        if (early && !ready_barrier())
            return;
        if (ROLE == PROTOCOL && is_last_sender())
            put_summaries(link, &own.ctx, NULL);
#pragma unroll 1
        for (;;) {
            if (ROLE == INDEX)
                find_destinations();
            block_barrier(); // The batch's destinations are in `send_shared.rows`.

            if (ROLE == COPY)
                write_rows();
            if (ROLE == INDEX)
                write_metadata();
            first += plan->batch_tokens;
            if (ROLE == COPY && first >= end && is_last_sender() && step->routes)
                write_totals();
            block_barrier(); // The batch is written, so its flags may follow it.

            if (ROLE == INDEX)
                signal_rows();
            if (first >= end)
                break;
            if (ROLE == INDEX) {
                load_choices();
                number_within_batch();
            }
        }
        if (ROLE == PROTOCOL && is_last_sender())
            signal_summaries(link, &own.ctx, routing->statistics_count,
                             histogram() + step->comm.experts);
    }

    // The grid of a whole call may have more blocks, which do not run this half.
    EPF_MEMBER bool is_last_sender() const {
        return blockIdx.x + 1 >= plan->split.blocks;
    }

    EPF_MEMBER bool gathers_scales() const {
        return FORM != EPF_BYTE && plan->gathered_bytes;
    }

    EPF_MEMBER int32_t *histogram() const {
        return (int32_t *)(dynamic_shared() + LINK::shared_bytes(&step->comm));
    }

    // ---- The copy warps ----

    EPF_MEMBER bool counts_earlier(int warp) const {
        return step->routes && warp * plan->batch_tokens < first;
    }

    EPF_MEMBER void load_part() {
        if (iter.row < end)
            loaded = load_fragment<FORM, ALIGNED, LOADS>(
                payload, unchecked_input_row(payload, iter.row), iter.part);
    }

    EPF_MEMBER void load_first_part(int warp) {
        iter = start_iter(plan->iter, warp);
        iter.row += first;
        load_part();
        if (!counts_earlier(warp))
            return;
        map = map_lanes(step->route.topk);
        earlier = load_earlier(routing, map, COPY_WARPS, warp * plan->batch_tokens, first);
    }

    EPF_MEMBER void encode() {
        encoded = encode_fragment<FORM, LOADS>(payload, &loaded, iter.part);
    }

    // The next part loads while this one is stored.
    EPF_MEMBER void write_rows() {
        int topk = step->route.topk, batch_end = min(first + plan->batch_tokens, end);
        while (iter.row < batch_end) {
            int part = iter.part;
            char *row =
                lane_id() < topk ? send_shared.rows[(iter.row - first) * topk + lane_id()] : NULL;
            char *gathered = (char *)send_shared.scales + (iter.row - first) * plan->gathered_bytes;
            advance(&iter);
            load_part();
            FOR_SET_LANES (lane, warp_ballot(row)) {
                epf_row_ref to = epf_window_row(payload, warp_shuffle_pointer(row, lane));
                to.scales = gathers_scales() ? gathered : to.scales;
                store_fragment<FORM, ALIGNED, LOADS>(payload, &encoded, part, to);
            }
            if (iter.row < end)
                encode();
        }
    }

    EPF_MEMBER void write_totals() const {
        const epf_comm *comm = &step->comm;
        write_counts(link, comm, send_shared.window.step_id, histogram(), routing,
                     COPY_WARPS * WARP);
        // Counted from the last thread, which has the least else to do.
        FOR_EVERY (peer, COPY_WARPS * WARP - 1 - (int)threadIdx.x, comm->ranks, COPY_WARPS * WARP)
            step->route.send_counts[peer] = histogram()[comm->experts + peer];
    }

    // ---- The index warp ----

    EPF_MEMBER epf_choice *choice_in_route() const {
        return step->route.choices + token * step->route.topk + map.column;
    }

    EPF_MEMBER void load_choices() {
        map = map_lanes(step->route.topk);
        token = lane_token(map, first, 0, end);
        numbered = {no_choice()};
        if (step->routes)
            given = load_choice(routing, token, map.column, end);
        else if (token < end)
            numbered.choice = *choice_in_route();
    }

    EPF_MEMBER void number_within_batch() {
        if (step->routes)
            numbered = number_in_warp(step, routing, map, given, token);
    }

    EPF_MEMBER int64_t window_offset() const {
        return (int64_t)numbered.choice.position * payload->wire_bytes;
    }

    EPF_MEMBER int send_slot() const {
        return token * step->route.topk + numbered.choice.ordinal;
    }

    EPF_MEMBER char *metadata_place() const {
        return send_shared.window.metadata +
               numbered.choice.position * epf_meta_bytes(step->route.topk);
    }

    EPF_MEMBER void find_destinations() {
        epf_choice &choice = numbered.choice;
        if (step->routes)
            choice = number_choice(&step->comm, numbered, histogram());
        sends = choice.first_on_rank && send_shared.routed &&
                share_of(plan->split, choice.ordinal) == share_of(plan->split);
        rank = sends ? epf_rank_of(&step->comm, choice.expert) : 0;
        char *row = link.row_buffer(rank, send_shared.window.rows,
                                    link.row_offset(rank, window_offset(), send_slot()));
        send_shared.rows[lane_id()] = sends ? row : NULL;
    }

    // A lane that `sends` finds its flag. The warp then writes each such lane's metadata with a
    // word for each lane, which a link carries as one packet.
    EPF_MEMBER void write_metadata() {
        epf_choice choice = numbered.choice;
        flag = link.find_flag(rank, send_shared.window.flags + choice.position);
        step_id = send_shared.window.step_id;
        if (!step->routes)
            return;
        char *meta = link.send_buffer(rank, metadata_place());
        int first_expert = epf_first_expert(&step->comm, rank);
        unsigned experts = epf_first_expert(&step->comm, rank + 1) - first_expert;
        send_shared.heads[lane_id()] = {token, choice.position, choice.ordinal};
        send_shared.entries[lane_id()] = {choice.expert, choice.index, choice.weight};
        warp_sync();
        int words = META_WORDS * (1 + step->route.topk);
        FOR_EVERY (first_word, 0, words, WARP) {
            int word = first_word + lane_id(), in_entries = min(word, words - 1) - META_WORDS;
            bool is_id = in_entries >= 0 && in_entries % META_WORDS == 0;
            FOR_SET_LANES (lane, warp_ballot(sends)) {
                int token_lane = lane - warp_shuffle(map.column, lane);
                int32_t value =
                    *(in_entries < 0
                          ? (const int32_t *)&send_shared.heads[lane] + word
                          : (const int32_t *)&send_shared.entries[token_lane] + in_entries);
                unsigned local = (unsigned)value - warp_shuffle(first_expert, lane);
                int32_t id = local < warp_shuffle(experts, lane) ? (int32_t)local : -1;
                int32_t *to = (int32_t *)warp_shuffle_pointer(meta, lane);
                if (word < words)
                    to[word] = is_id ? id : value;
            }
        }
        if (token < end && share_of(plan->split) == 0)
            write_choice(choice_in_route(), choice);
    }

    EPF_MEMBER void signal_rows() const {
        auto puts = [&] {
            link.put(rank, metadata_place(), step->routes ? epf_meta_bytes(step->route.topk) : 0);
            link.put_row(rank, send_shared.window.rows, window_offset(), send_slot(),
                         epf_window_row_bytes(payload), payload->data_bytes > 0);
        };
        if (gathers_scales())
            send_gathered_scales(sends ? send_shared.rows[lane_id()] + payload->scales_offset
                                       : NULL,
                                 (const char *)send_shared.scales, map.token * plan->gathered_bytes,
                                 plan->gathered_bytes);
        if (sends) {
            release_fence();
            link.put_signal(flag, step_id, puts);
        }
        warp_sync();
    }

    // ---- The protocol warp ----

    EPF_MEMBER bool begin() {
        const epf_comm *comm = &step->comm;
        bool ready = begin_send_half(link, &own);
        if (lane_id() == 0) {
            send_shared.window =
                find_window(step, payload, own.ctx.counter, comm->rank * comm->max_tokens);
            send_shared.routed = epf_has_routing(&own.ctx);
        }
        return ready;
    }
};

#endif
