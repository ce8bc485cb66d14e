// The link: how a kernel reaches a peer. Phases are templates over it, and touch another rank's
// memory in no other way. A `place` in a peer's segment is named by the same place in our own.
#ifndef EPF_EXCHANGE_GPU_LINK_CUH
#define EPF_EXCHANGE_GPU_LINK_CUH

#include "exchange/gpu/block.cuh"

EPF_COLD void add_traffic(const epf_comm *comm, int rank, int bytes, int dispatch_rows,
                          int read_bytes) {
    epf_traffic *traffic = &epf_own_state(comm)->traffic;
    if (rank == comm->rank)
        return;
    atomicAdd((unsigned long long *)&traffic->bytes, bytes);
    atomicAdd((unsigned long long *)&traffic->dispatch_rows, dispatch_rows);
    atomicAdd((unsigned long long *)&traffic->remote_read_bytes, read_bytes);
}

// The link to ranks whose segments are mapped here, over NVLink or PCIe. If CACHED, it keeps their
// addresses at the start of dynamic shared memory, which saves a short kernel a dependent load.
template <bool CACHED>
struct mapped_link {
    const epf_step *step;

    static __host__ __device__ size_t shared_bytes(const epf_comm *comm) {
        return CACHED ? comm->ranks * sizeof(char *) : 0;
    }

    // One thread of the block does these two for each rank, and a barrier passes the result on.
    // They are apart so that other loads can overlap the first.
    EPF_MEMBER char *load_peer(int rank) const {
        return epf_mapped_segments(&step->comm)[rank];
    }

    EPF_MEMBER void cache_peer(int rank, char *peer) const {
        if (CACHED)
            ((char **)dynamic_shared())[rank] = peer;
    }

    // The peer's own memory, to write or read in place: its segment, or a place there.
    EPF_MEMBER char *peer_pointer(int rank) const {
        return CACHED ? ((char **)dynamic_shared())[rank] : load_peer(rank);
    }

    template <typename T>
    EPF_MEMBER T *peer_pointer(int rank, T *place) const {
        return (T *)(peer_pointer(rank) + ((char *)place - step->comm.segment));
    }

    // Memory to fill, and never to read, for a `put` to that place.
    template <typename T>
    EPF_MEMBER T *send_buffer(int rank, T *place) const {
        return peer_pointer(rank, place);
    }

    // Sends `bytes` of a send buffer, which this thread has written or has seen written through a
    // barrier. Here they have already left.
    EPF_MEMBER void put(int rank, const void *, int bytes, int dispatch_rows = 0) const {
        count_access(rank, bytes, dispatch_rows);
    }

    // The same for a row that goes to `offset` in a peer's `window`. A link that sends from memory
    // of its own has too little for every place, so the row also has a `slot`: in dispatch
    // [token][ordinal], and in combine [received token], or if invariant [received token][column].
    // `row_buffer` takes what `row_offset` gave.
    EPF_MEMBER int64_t row_offset(int, int64_t offset, int) const {
        return offset;
    }

    EPF_MEMBER char *row_buffer(int rank, char *window, int64_t row_offset) const {
        return peer_pointer(rank, window + row_offset);
    }

    EPF_MEMBER void put_row(int rank, const char *, int64_t, int, int bytes,
                            int dispatch_rows = 0) const {
        count_access(rank, bytes, dispatch_rows);
    }

    // A peer's flag. It is found apart from signalling, so that no load follows a fence.
    struct remote_flag {
        int rank;
        uint64_t *address;
    };

    EPF_MEMBER remote_flag find_flag(int rank, uint64_t *place) const {
        return {rank, peer_pointer(rank, place)};
    }

    // Runs `puts`, and signals the flag after them with a relaxed store. After a release_fence, it
    // also follows all earlier puts and accesses. Here puts only count, so they can come last.
    template <typename PUTS>
    EPF_MEMBER void put_signal(remote_flag flag, uint64_t word, PUTS puts) const {
        store_relaxed(flag.address, word);
        if (!step->counts_traffic)
            return;
        puts();
        count_access(flag.rank, sizeof word);
    }

    EPF_MEMBER void signal(int rank, uint64_t *place, uint64_t word) const {
        put_signal(find_flag(rank, place), word, [] {});
    }

    // Counts traffic, while a benchmark asks for it. Whoever uses peer_pointer calls it.
    EPF_MEMBER void count_access(int rank, int bytes, int dispatch_rows = 0, int read = 0) const {
        if (step->counts_traffic)
            add_traffic(&step->comm, rank, bytes, dispatch_rows, read);
    }
};

#endif
