// The parts of a transfer that both back ends share.
#ifndef EPF_BALANCE_COPIES_TRANSFER_H
#define EPF_BALANCE_COPIES_TRANSFER_H

#include "balance/copies/state.h"
#include "balance/solve/copies.h"

EPF_INLINE int epf_spare_count(const epf_copy_transfer *transfer) {
    return transfer->comm.ranks * transfer->spare_slots;
}

EPF_INLINE int epf_sender_of(const epf_copy_transfer *transfer, int source) {
    return epf_rank_of_slot(transfer->slots, transfer->comm.ranks, source);
}

// This rank's own slot that is copied to `spare`, an index of [R, S]; or -1.
EPF_INLINE int epf_own_source(const epf_copy_transfer *transfer, int spare) {
    int slot = transfer->state->sources[spare] - transfer->first_slot;
    return slot >= 0 && slot < transfer->own_slots ? slot : -1;
}

// Of the rank's buffer in its segment.
EPF_INLINE int64_t epf_buffer_offset(const epf_copy_transfer *transfer, int rank) {
    return (int64_t)transfer->state->gathered[rank].buffer * EPF_COPIER_ALIGNMENT;
}

// `spare` counts from 0 on the buffer's rank.
EPF_INLINE char *epf_spare_in(char *buffer, const epf_copy_tensor *tensor, int spare) {
    return buffer + tensor->offset + spare * tensor->bytes;
}

EPF_INLINE uint64_t *epf_arrival_flags(char *buffer, int spare) {
    return (uint64_t *)buffer + (int64_t)spare * EPF_COPY_PARTS;
}

// It only has to tell honest mistakes apart.
EPF_INLINE uint32_t epf_hash_copy(int spare, int32_t source) {
    uint32_t hash = ((uint32_t)source * EPF_COPIER_MAX_SLOTS + (uint32_t)spare) * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    // Small enough for the sum over all spare slots.
    return (hash ^ hash >> 13) >> 11;
}

EPF_PHASE void epf_announce_buffer(const epf_copy_transfer *transfer) {
    epf_copy_announcement *own = &transfer->state->own;
    EPF_FOR_EACH (word, 1) {
        own->buffer =
            (uint32_t)((transfer->buffer - transfer->comm.segment) / EPF_COPIER_ALIGNMENT);
        own->number = own->number == UINT32_MAX ? 1 : own->number + 1;
        own->copies_hash = 0;
    }
    epf_barrier();
    EPF_FOR_EACH (spare, epf_spare_count(transfer))
        epf_add_to((int32_t *)&own->copies_hash,
                   (int32_t)epf_hash_copy(spare, transfer->copies[spare]));
}

// Fills the state's `sources`. False if the step succeeded, but `copies` cannot be carried out.
// Every rank then finds so.
EPF_PHASE bool epf_check_copies(const epf_copy_transfer *transfer) {
    epf_copier_state *state = transfer->state;
    const epf_copy_announcement *gathered = state->gathered;
    int spares = epf_spare_count(transfer);
    bool stepped = gathered[transfer->comm.rank].buffer != 0, wrong = false;
    EPF_FOR_EACH (rank, transfer->comm.ranks)
        wrong |= gathered[rank].buffer && gathered[rank].copies_hash != state->own.copies_hash;
    EPF_FOR_EACH (spare, spares) {
        int32_t source = transfer->copies[spare];
        wrong |= source != -1 && (source < 0 || source >= transfer->slots ||
                                  !gathered[epf_sender_of(transfer, source)].buffer ||
                                  !gathered[spare / transfer->spare_slots].buffer);
    }
    wrong = epf_barrier_or(wrong);
    EPF_FOR_EACH (spare, spares)
        state->sources[spare] = stepped && !wrong ? transfer->copies[spare] : -1;
    return !(stepped && wrong);
}

// Follows a barrier after the above.
EPF_PHASE void epf_link_copies(const epf_copy_transfer *transfer) {
    epf_copier_state *state = transfer->state;
    int spares = epf_spare_count(transfer);
    EPF_FOR_EACH (spare, spares) {
        bool is_first = epf_own_source(transfer, spare) >= 0;
        int next = -1;
        for (int other = is_first ? spares - 1 : -1; other >= 0; other--) {
            bool same = state->sources[other] == state->sources[spare];
            next = same && other > spare ? other : next;
            is_first = is_first && !(same && other < spare);
        }
        state->next[spare] = next;
        state->is_first[spare] = is_first;
    }
}

#endif
