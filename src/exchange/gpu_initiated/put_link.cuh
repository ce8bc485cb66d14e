// The link to ranks of which only some are mapped. The others get puts and signals (net.cuh).
//
// - A row is written to a send buffer, and put from there into its slot of the peer's window. It
//   has no flag, which saves the network an atomic operation for each row.
// - Summaries, counts, statistics and token metadata are written to `headers`. The block that ends
//   last puts them, and signals the summary's flag, which so covers all of the step's puts.
// - The receive halves are those of one node. They acquire the summaries before they read a row.
//
// A rank tells that it has finished a step only after it has seen that step's summary or refusal
// from every such peer, and so after all of their puts have landed. Two things follow for a step
// that has waited for its prerequisite. No earlier put, from any rank, can land on top of its own.
// And its send buffers, which are indexed like the windows and the ring, are free without a flush.
#ifndef EPF_EXCHANGE_GPU_INITIATED_PUT_LINK_CUH
#define EPF_EXCHANGE_GPU_INITIATED_PUT_LINK_CUH

#include "exchange/gpu/handshake.cuh"
#include "exchange/gpu_initiated/link.h"
#include "exchange/gpu_initiated/net.cuh"

// With weak signals, each of a step's n puts takes 1 from the step in the summary's flag, and the
// summary's own signal adds n back. The flag then shows the step only when all have landed.
constexpr uint64_t FLAG_STEP = UINT64_C(1) << 32;

EPF_DEVICE bool takes_puts(const epf_comm *comm, const epf_link *link, int rank) {
    return epf_mapped_segments(comm)[rank] == link->headers;
}

EPF_DEVICE net_peer peer_of(const epf_comm *comm, const epf_link *link, int rank, int channel = 0) {
    return {comm, link->net, rank, link->indices[rank], channel};
}

EPF_DEVICE int64_t offset_of(const epf_comm *comm, const void *place) {
    return (const char *)place - comm->segment;
}

EPF_DEVICE void count_network(const epf_step *step, int64_t bytes, int rows) {
    epf_traffic *traffic = &epf_own_state(&step->comm)->traffic;
    if (!step->counts_traffic)
        return;
    atomicAdd((unsigned long long *)&traffic->network_bytes, (unsigned long long)bytes);
    atomicAdd((unsigned long long *)&traffic->network_rows, (unsigned long long)rows);
}

// A reset waits until the peer's words have come to what is counted here (reset.c).
EPF_DEVICE void add_signal(const epf_link *link, net_peer peer, const uint64_t *word,
                           uint64_t amount) {
    if (net_signal(peer, offset_of(peer.comm, word), amount))
        atomicAdd((unsigned long long *)&link->peers[peer.rank].signalled,
                  (unsigned long long)amount);
}

// A put that the summary of step `step_id` is to cover.
EPF_COLD void put_before_summary(const epf_step *step, const epf_link *link, uint64_t step_id,
                                 int rank, const void *to, const void *from, int64_t bytes) {
    const epf_comm *comm = &step->comm;
    if (bytes == 0)
        return;
    if (!link->traits.strong_signals)
        atomicAdd((unsigned long long *)&link->peers[rank].puts, 1ull);
    net_put(peer_of(comm, link, rank), offset_of(comm, to), offset_of(comm, from), bytes,
            offset_of(comm, &epf_summary_of(comm, step_id, comm->rank)->flag), 0 - FLAG_STEP);
    count_network(step, bytes, 0);
}

// Amounts are positive, so in whatever order they land, the peer's word never runs ahead.
EPF_COLD void raise_finished(const epf_comm *comm, const epf_link *link, int rank, uint64_t step) {
    uint64_t told = link->peers[rank].finished;
    if (told == 0)
        told = epf_own_state(comm)->first_step - 1;
    if (step <= told)
        return;
    link->peers[rank].finished = step;
    add_signal(link, peer_of(comm, link, rank), &epf_progress_of(comm, comm->rank)->finished,
               step - told);
}

// Where `headers` holds what goes to `place` in the segment of `rank`. Each of these arrays has an
// entry for every source, and there the destination takes the source's part.
EPF_DEVICE char *header_buffer(const epf_step *step, const epf_link *link, int rank,
                               const void *place) {
    const epf_comm *comm = &step->comm;
    int64_t offset = offset_of(comm, place), entry_bytes = sizeof(epf_summary);
    if (offset >= comm->offsets.metadata[0])
        entry_bytes = comm->max_tokens * epf_meta_bytes(step->route.topk);
    else if (offset >= comm->offsets.statistics)
        entry_bytes = comm->max_statistics * (int64_t)sizeof(int32_t);
    else if (offset >= comm->offsets.counts)
        entry_bytes = comm->max_local_experts * (int64_t)sizeof(int32_t);
    return link->headers + offset + (rank - comm->rank) * entry_bytes;
}

struct put_link : mapped_link<true> {
    const epf_link *link;
    // A combine with more rows than its send buffer holds uses each slot again, a batch later.
    int slots, token_slots;

    EPF_MEMBER put_link(const epf_step *step, const epf_link *link, int slots = INT32_MAX,
                        int token_slots = 0)
        : mapped_link<true>{step}, link(link), slots(slots), token_slots(token_slots) {}

    EPF_MEMBER bool is_remote(int rank) const {
        return peer_pointer(rank) == link->headers;
    }

    template <typename T>
    EPF_MEMBER T *send_buffer(int rank, T *place) const {
        return is_remote(rank) ? (T *)header_buffer(step, link, rank, place)
                               : peer_pointer(rank, place);
    }

    // ---- Rows ----

    EPF_MEMBER int64_t slot_offset(int slot) const {
        return (slot < slots ? slot : slot % slots) * step->comm.row_bytes;
    }

    EPF_MEMBER char *send_rows(const char *window) const {
        const epf_comm *comm = &step->comm;
        bool combines = step->kind == EPF_STEP_LL_COMBINE;
        const char *odd = combines ? epf_combine_rows_of(comm, 1) : epf_dispatch_rows_of(comm, 1);
        return link->send_rows[combines][window >= odd];
    }

    // It may run before the cache is filled, and with any `rank` from a broken group's handle.
    EPF_MEMBER int64_t row_offset(int rank, int64_t offset, int slot) const {
        bool remote =
            (unsigned)rank < (unsigned)step->comm.ranks && takes_puts(&step->comm, link, rank);
        return remote ? slot_offset(slot) : offset;
    }

    EPF_MEMBER char *row_buffer(int rank, char *window, int64_t row_offset) const {
        return is_remote(rank) ? send_rows(window) + row_offset
                               : peer_pointer(rank, window + row_offset);
    }

    EPF_MEMBER void put_row(int rank, const char *window, int64_t offset, int slot, int bytes,
                            int dispatch_rows = 0) const {
        count_access(rank, bytes, dispatch_rows);
        if (!is_remote(rank))
            return;
        put_before_summary(step, link, coming_step(step), rank, window + offset,
                           send_rows(window) + slot_offset(slot), bytes);
        count_network(step, 0, dispatch_rows);
        if (token_slots &&
            (int64_t)slot + slots < (int64_t)step->route.header->received * token_slots)
            net_flush(peer_of(&step->comm, link, rank));
    }

    // ---- Flags ----

    template <typename PUTS>
    EPF_MEMBER void put_signal(remote_flag flag, uint64_t word, PUTS puts) const {
        const epf_comm *comm = &step->comm;
        if (!is_remote(flag.rank))
            return mapped_link<true>::put_signal(flag, word, puts);
        uint64_t into_summaries = (char *)flag.address - link->headers - comm->offsets.summaries;
        if (into_summaries < EPF_RING * comm->ranks * sizeof(epf_summary))
            link->peers[flag.rank].posted_flag = word;
        puts();
    }

    // The phases signal nothing else on its own than `finished`.
    EPF_MEMBER void signal(int rank, uint64_t *place, uint64_t word) const {
        if (is_remote(rank))
            raise_finished(&step->comm, link, rank, word);
        else
            mapped_link<true>::signal(rank, place, word);
    }
};

// Waits for the summary or the refusal of a peer that takes puts.
EPF_COLD void await_puts(const epf_comm *comm, const epf_link *link, uint64_t step_id, int rank) {
    uint64_t *flag = &epf_summary_of(comm, step_id, rank)->flag;
    const uint64_t *refused = &epf_progress_of(comm, rank)->refused;
    spin_state wait = {};
    while (load_acquire(refused) < step_id && !epf_summary_is_ready(load_acquire(flag), step_id))
        if (!keep_waiting(&wait, comm, step_id, rank))
            return;
    if (link->traits.needs_acquire)
        net_acquire(flag);
}

// For a thread that has seen all of the step's other puts made, and its headers written.
EPF_COLD void post_summary(const epf_step *step, const epf_link *link, epf_step_counter counter,
                           int statistics_count, int rank) {
    const epf_comm *comm = &step->comm;
    uint64_t step_id = counter.step;
    epf_link_peer *peer = &link->peers[rank];
    epf_summary *summary = epf_summary_of(comm, step_id, comm->rank);
    auto put = [&](const void *place, int64_t bytes) {
        put_before_summary(step, link, step_id, rank, place, header_buffer(step, link, rank, place),
                           bytes);
    };
    put(&summary->signature, 2 * sizeof(uint64_t));
    if (step->routes) {
        int experts = epf_first_expert(comm, rank + 1) - epf_first_expert(comm, rank);
        put(epf_counts_of(comm, step_id, comm->rank), experts * sizeof(int32_t));
        put(epf_statistics_of(comm, step_id, comm->rank), statistics_count * sizeof(int32_t));
    }
    if (step->routes && step->kind == EPF_STEP_LL_DISPATCH) {
        int64_t bytes = epf_meta_bytes(step->route.topk);
        put(epf_metadata_of(comm, epf_counter_parity(counter)) +
                comm->rank * comm->max_tokens * bytes,
            epf_summary_tokens(peer->posted_flag) * bytes);
    }
    // Each amount is at least a turn of the ring, so the flag shows this step only with all of
    // them.
    uint64_t *flag = &peer->summary_flags[step_id % EPF_RING];
    uint64_t puts = atomicExch((unsigned long long *)&peer->puts, 0ull);
    add_signal(link, peer_of(comm, link, rank), &summary->flag,
               peer->posted_flag - *flag + puts * FLAG_STEP);
    *flag = peer->posted_flag;
}

// The first `threads` of a block share the peers. A broken rank signals nothing.
EPF_DEVICE void post_summaries(const epf_step *step, const epf_link *link, epf_step_counter counter,
                               int statistics_count, int threads) {
    const epf_comm *comm = &step->comm;
    if (load_relaxed(&epf_own_state(comm)->broken))
        return;
    FOR_EVERY (rank, (int)threadIdx.x, comm->ranks, threads)
        if (takes_puts(comm, link, rank))
            post_summary(step, link, counter, statistics_count, rank);
}

// The code that reads what was put cannot call the network, so where that needs an acquire this
// comes first. The first `threads` of a block share the peers.
EPF_DEVICE void acquire_puts(const epf_comm *comm, const epf_link *link, uint64_t step_id,
                             int threads) {
    if (!link->traits.needs_acquire || load_relaxed(&epf_own_state(comm)->broken))
        return;
    FOR_EVERY (rank, (int)threadIdx.x, comm->ranks, threads)
        if (takes_puts(comm, link, rank))
            await_puts(comm, link, step_id, rank);
}

// Every thread of every block calls it, and no block waits. True in the block that comes last,
// which has then acquired what all have written.
EPF_DEVICE bool ends_last(const epf_link *link) {
    bool last = true;
    block_barrier();
    if (threadIdx.x == 0) {
        release_fence();
        last = atomicAdd(link->ended_blocks, 1u) == gridDim.x - 1;
        if (last)
            atomicExch(link->ended_blocks, 0u);
        release_fence();
    }
    return block_barrier_and(last);
}

#endif
