// A rank's turn in a step: the clock, progress and summaries of protocol.h. One warp of a block
// does each of these for all peers, and a barrier passes what it acquired on to the others.
#ifndef EPF_EXCHANGE_GPU_TURN_CUH
#define EPF_EXCHANGE_GPU_TURN_CUH

#include "exchange/gpu/waits.cuh"

// What a kernel reads first. Nothing in it depends on another load.
struct turn {
    epf_clock clock;
    epf_route_header header; // only in a step that does not route
    uint64_t first_step;
    uint32_t broken;
};

EPF_DEVICE turn read_turn(const epf_step *step, const epf_clock *clock) {
    epf_state *state = own_state(&step->world);
    turn now = {*clock, {}, state->first_step, load_relaxed(&state->broken)};
    if (!step->routes)
        now.header = *step->route.header;
    return now;
}

EPF_DEVICE epf_clock *clock_cell(const epf_step *step, int cell) {
    return &own_state(&step->world)->clocks[cell];
}

// For a kernel that runs before its step's clock stands, or while it is being written.
EPF_DEVICE uint64_t coming_step(const epf_step *step) {
    return clock_cell(step, step->clock_cell)->step + 1;
}

EPF_DEVICE bool has_routing(const epf_step *step, const turn *now) {
    return step->routes || epf_route_is_filled(&step->route, now->header, now->first_step);
}

// Whether a kernel that takes no turn can trust the handle.
EPF_DEVICE bool holds_routing(const epf_step *step) {
    const epf_state *state = own_state(&step->world);
    return !state->broken &
           epf_route_is_filled(&step->route, *step->route.header, state->first_step);
}

EPF_DEVICE uint64_t detail_of(const epf_step *step, const turn *now) {
    if (step->routes)
        return (uint64_t)step->route.tokens;
    return has_routing(step, now) ? epf_handle_detail(now->header.step) : EPF_NO_ROUTING;
}

// ---- Traffic ----

EPF_COLD void add_traffic(const epf_world *world, int rank, int bytes, int dispatch_rows,
                          int read_bytes) {
    epf_traffic *traffic = &own_state(world)->traffic;
    if (rank == world->rank)
        return;
    atomicAdd((unsigned long long *)&traffic->bytes, bytes);
    atomicAdd((unsigned long long *)&traffic->dispatch_rows, dispatch_rows);
    atomicAdd((unsigned long long *)&traffic->remote_read_bytes, read_bytes);
}

EPF_DEVICE void count_sent(const epf_step *step, int rank, int bytes, int dispatch_rows = 0) {
    if (step->counts_traffic)
        add_traffic(&step->world, rank, bytes, dispatch_rows, 0);
}

EPF_DEVICE void count_read(const epf_step *step, int rank, int bytes) {
    if (step->counts_traffic)
        add_traffic(&step->world, rank, bytes, 0, bytes);
}

// ---- Progress ----

// Relaxed, since the reads that it speaks of belong to kernels that have completed.
EPF_DEVICE void tell_finished(const epf_step *step, char *peer, int rank, uint64_t number) {
    const epf_world *world = &step->world;
    store_relaxed(&epf_progress_of(world, peer, world->rank)->finished,
                  number - step->finished_lag);
    count_sent(step, rank, sizeof number);
}

EPF_COLD bool await_progress(const epf_world *world, epf_clock clock) {
    patience wait = {};
    FOR_LANES (rank, world->ranks) {
        const uint64_t *finished = &epf_progress_of(world, world->segment, rank)->finished;
        while (load_acquire(finished) < epf_clock_prerequisite(clock))
            if (!keep_waiting(&wait, world, clock.step, rank))
                return false;
    }
    return true;
}

// Advances `now` to this step, tells the peers if `tells`, and waits until they can be written to.
// It also copies their segments' addresses to `peers`.
EPF_DEVICE bool begin_turn(const epf_step *step, turn *now, bool tells, char **peers) {
    const epf_world *world = &step->world;
    uint64_t least_finished = UINT64_MAX;
    FOR_LANES (rank, world->ranks) {
        char *peer = epf_peer(world, rank);
        least_finished = min(least_finished,
                             load_acquire(&epf_progress_of(world, world->segment, rank)->finished));
        peers[rank] = peer;
        if (tells && !now->broken)
            tell_finished(step, peer, rank, now->clock.step + 1);
    }
    now->clock = epf_clock_advance(now->clock, step->kind);
    return warp_all(!now->broken && (least_finished >= epf_clock_prerequisite(now->clock) ||
                                     await_progress(world, now->clock)));
}

// ---- Summaries ----

// The block's first `threads` send the counts of `tallies`, and the statistics. A barrier must
// follow.
EPF_DEVICE void post_counts(const epf_step *step, uint64_t number, char *const *peers,
                            const int32_t *tallies, const epf_routing *routing, int threads) {
    const epf_world *world = &step->world;
    FOR_EVERY (expert, (int)threadIdx.x, world->experts, threads) {
        int rank = epf_rank_of(world, expert);
        int32_t *counts = epf_counts_of(world, peers[rank], number, world->rank);
        counts[expert - epf_first_expert(world, rank)] = tallies[expert];
        count_sent(step, rank, sizeof(int32_t));
    }
    FOR_EVERY (at, (int)threadIdx.x, routing->statistics_count, threads) {
        int32_t value = routing->statistics[at];
        FOR_EVERY (rank, 0, world->ranks, 1) {
            epf_statistics_of(world, peers[rank], number, world->rank)[at] = value;
            count_sent(step, rank, sizeof value);
        }
    }
}

// All but the arrival words. `offer` may be NULL.
EPF_DEVICE void write_summaries(const epf_step *step, const turn *now, char *const *peers,
                                const epf_offer *offer) {
    const epf_world *world = &step->world;
    uint64_t number = now->clock.step;
    FOR_LANES (rank, world->ranks) {
        epf_summary *summary = epf_summary_of(world, peers[rank], number, world->rank);
        store_relaxed(&summary->signature,
                      epf_tagged(number, epf_signature(step->signature, now->clock)));
        store_relaxed(&summary->detail, epf_tagged(number, detail_of(step, now)));
        if (offer)
            summary->offer = *offer;
        count_sent(step, rank, offsetof(epf_summary, offer) + (offer ? sizeof *offer : 0));
    }
}

// `tokens` [R] may be NULL.
EPF_DEVICE void release_summaries(const epf_world *world, uint64_t number, char *const *peers,
                                  const int32_t *tokens) {
    release_fence();
    FOR_LANES (rank, world->ranks)
        store_relaxed(&epf_summary_of(world, peers[rank], number, world->rank)->arrival,
                      epf_arrival_word(number, tokens ? tokens[rank] : 0));
}

// Gives the arrival word, or 0 if it will never come.
EPF_DEVICE uint64_t await_arrival(const epf_world *world, uint64_t number, int source) {
    const uint64_t *arrival = &epf_summary_of(world, world->segment, number, source)->arrival;
    const uint64_t *refused = &epf_progress_of(world, world->segment, source)->refused;
    patience wait = {};
    uint64_t latest_refused = 0;
    do {
        uint64_t next_refused = load_relaxed(refused);
        uint64_t word = load_acquire(arrival);
        if (epf_has_arrived(word, number))
            return word;
        if (latest_refused >= number) {
            report_fault(world, number, EPF_FAULT_PEER_REFUSED, source, 0, 0);
            return 0;
        }
        if (next_refused >= number)
            latest_refused = load_acquire(refused);
    } while (keep_waiting(&wait, world, number, source));
    return 0;
}

// No arrival word, since it lacks bit 31.
constexpr uint64_t OTHER_HANDLE = 1;

// The careful way to read a summary, for one that is late or not as expected. Gives its arrival
// word, 0 if the step has failed, or OTHER_HANDLE, which it does not report.
EPF_COLD uint64_t judge_summary(const epf_step *step, uint64_t number, int source,
                                uint64_t own_signature, uint64_t own_detail) {
    const epf_world *world = &step->world;
    const epf_summary *summary = epf_summary_of(world, world->segment, number, source);
    // Its counts and statistics have been zero since it was masked.
    if (epf_is_masked(world, source))
        return epf_arrival_word(number, 0);
    uint64_t arrival = await_arrival(world, number, source);
    if (!arrival)
        return 0;
    uint64_t signature = load_relaxed(&summary->signature) & EPF_UNTAGGED;
    uint64_t detail = load_relaxed(&summary->detail) & EPF_UNTAGGED;
    if (signature != own_signature)
        report_fault(world, number, EPF_FAULT_OTHER_CALL, source, signature, own_signature);
    else if (step->routes || (detail == own_detail && detail != EPF_NO_ROUTING))
        return arrival;
    else if (own_detail == EPF_NO_ROUTING)
        report_fault(world, number, EPF_FAULT_UNROUTED, world->rank, 0, 0);
    else if (detail == EPF_NO_ROUTING)
        report_fault(world, number, EPF_FAULT_PEER_UNROUTED, source, 0, 0);
    else
        return OTHER_HANDLE;
    return 0;
}

EPF_COLD void report_other_handle(const epf_world *world, uint64_t number, int source,
                                  uint64_t own_detail) {
    uint64_t detail = load_relaxed(&epf_summary_of(world, world->segment, number, source)->detail);
    report_fault(world, number, EPF_FAULT_OTHER_HANDLE, source, detail & EPF_UNTAGGED, own_detail);
}

// Whether every rank takes this same step. `tokens` [R], if given, gets what each sends here.
EPF_DEVICE bool await_summaries(const epf_step *step, const turn *now, int32_t *tokens) {
    const epf_world *world = &step->world;
    uint64_t number = now->clock.step;
    uint64_t own_signature = epf_signature(step->signature, now->clock);
    uint64_t own_detail = detail_of(step, now);
    bool agreed = !now->broken;
    int other_handle = -1;
    FOR_LANES (source, now->broken ? 0 : world->ranks) {
        const epf_summary *summary = epf_summary_of(world, world->segment, number, source);
        uint64_t signature = load_relaxed(&summary->signature);
        uint64_t detail = load_relaxed(&summary->detail);
        uint64_t arrival = load_acquire(&summary->arrival);
        // A detail of zero might be fresh memory, read before the arrival word was written.
        bool same_handle =
            detail == epf_tagged(number, own_detail) && detail && own_detail != EPF_NO_ROUTING;
        if (!(epf_has_arrived(arrival, number) & (signature == epf_tagged(number, own_signature)) &
              (step->routes | same_handle)))
            arrival = judge_summary(step, number, source, own_signature, own_detail);
        agreed &= arrival != 0;
        other_handle = arrival == OTHER_HANDLE ? source : other_handle;
        if (tokens)
            tokens[source] = epf_arrival_tokens(arrival);
    }
    if (warp_all(agreed && other_handle < 0))
        return true;
    // All ranks must break or none, and one that refused or has no routing compares no handles.
    if (warp_all(agreed) && other_handle >= 0)
        report_other_handle(world, number, other_handle, own_detail);
    return false;
}

#endif
