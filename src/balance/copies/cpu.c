// The copier's CPU back end.
#include "balance/copies/choose.h"
#include "balance/copies/copier.h"
#include "balance/copies/rows.h"
#include "balance/copies/transfer.h"
#include "core/dtype.h"
#include "exchange/cpu/step_ctx.h"

#include <string.h>

#define SUMS_AT_ONCE 1024

static epf_status choose(const epf_copy_choice *choice, epf_stream stream) {
    (void)stream;
    epf_choice_scratch scratch;
    epf_choose_copies(choice, &scratch);
    return EPF_OK;
}

static epf_step_ctx latest_step(const epf_copy_call *call) {
    return epf_make_step_ctx(call->step, epf_own_state(&call->step->comm)->counters[0]);
}

static epf_status announce(const epf_copy_call *call, epf_stream stream) {
    (void)stream;
    epf_announce_buffer(&call->transfer);
    return EPF_OK;
}

static epf_status check(const epf_copy_call *call, epf_stream stream) {
    (void)stream;
    epf_step_ctx ctx = latest_step(call);
    if (!epf_check_copies(&call->transfer))
        epf_report(&ctx, EPF_FAULT_OTHER_COPIES, ctx.comm->rank, 0, 0);
    return EPF_OK;
}

static epf_status put(const epf_copy_call *call, epf_stream stream) {
    (void)stream;
    const epf_copy_transfer *transfer = &call->transfer;
    for (int spare = 0; spare < epf_spare_count(transfer); spare++) {
        int slot = epf_own_source(transfer, spare);
        if (slot < 0)
            continue;
        int rank = spare / transfer->spare_slots, place = spare % transfer->spare_slots;
        char *buffer = transfer->comm.segment + epf_buffer_offset(transfer, rank);
        for (int at = 0; at < transfer->count; at++) {
            const epf_copy_tensor *tensor = &transfer->tensors[at];
            epf_link_write(call->step, rank, epf_spare_in(buffer, tensor, place),
                           tensor->slots + slot * tensor->stride, tensor->bytes);
        }
        epf_link_signal(call->step, rank, epf_arrival_flags(buffer, place),
                        transfer->state->gathered[rank].number);
    }
    return EPF_OK;
}

typedef struct arrivals {
    epf_step_ctx ctx;
    const epf_copy_transfer *transfer;
} arrivals;

static bool has_sent(const epf_step_ctx *ctx, int sender, int64_t unused) {
    (void)unused;
    const epf_copy_transfer *transfer = ((const arrivals *)ctx)->transfer;
    for (int place = 0; place < transfer->spare_slots; place++) {
        int source = transfer->state->sources[ctx->comm->rank * transfer->spare_slots + place];
        if (source >= 0 && epf_sender_of(transfer, source) == sender &&
            epf_link_poll(epf_arrival_flags(transfer->buffer, place)) !=
                transfer->state->own.number)
            return false;
    }
    return true;
}

static epf_status await(const epf_copy_call *call, epf_stream stream) {
    (void)stream;
    arrivals awaited = {latest_step(call), &call->transfer};
    (void)epf_await(&awaited.ctx, has_sent, 0); // A failure is in the group's faults.
    return EPF_OK;
}

static epf_status stage(const epf_copy_call *call, epf_stream stream) {
    (void)stream;
    const epf_copy_transfer *transfer = &call->transfer;
    const int32_t *own = transfer->copies + (int64_t)transfer->comm.rank * transfer->spare_slots;
    for (int place = 0; place < transfer->spare_slots; place++) {
        for (int at = 0; own[place] >= 0 && at < transfer->count; at++) {
            const epf_copy_tensor *tensor = &transfer->tensors[at];
            char *to = epf_spare_in(transfer->buffer, tensor, place);
            const char *from = tensor->gradients + place * tensor->bytes;
            if (to != from)
                memcpy(to, from, (size_t)tensor->bytes);
        }
    }
    return EPF_OK;
}

// Inlined for each dtype, so that the loops are vectorised.
static inline __attribute__((always_inline)) void
add_as(const epf_copy_call *call, const epf_copy_tensor *tensor, int first_spare, epf_dtype dtype) {
    const epf_copy_transfer *transfer = &call->transfer;
    char *own = tensor->slots + epf_own_source(transfer, first_spare) * tensor->stride;
    int64_t elements = tensor->bytes / epf_dtype_bytes(dtype);
    for (int64_t first = 0; first < elements; first += SUMS_AT_ONCE) {
        float sums[SUMS_AT_ONCE];
        int64_t count = epf_min(SUMS_AT_ONCE, elements - first);
        for (int64_t at = 0; at < count; at++)
            sums[at] = epf_load_float(own, dtype, first + at);
        for (int spare = first_spare; spare >= 0; spare = transfer->state->next[spare]) {
            int rank = spare / transfer->spare_slots;
            char *buffer =
                epf_link_peer_pointer(call->step, rank) + epf_buffer_offset(transfer, rank);
            const char *from = epf_spare_in(buffer, tensor, spare % transfer->spare_slots);
            for (int64_t at = 0; at < count; at++)
                sums[at] += epf_load_float(from, dtype, first + at);
        }
        for (int64_t at = 0; at < count; at++)
            epf_store_float(own, dtype, first + at, sums[at]);
    }
}

static epf_status add(const epf_copy_call *call, epf_stream stream) {
    (void)stream;
    const epf_copy_transfer *transfer = &call->transfer;
    epf_link_copies(transfer);
    for (int spare = 0; spare < epf_spare_count(transfer); spare++) {
        for (int at = 0; transfer->state->is_first[spare] && at < transfer->count; at++) {
            const epf_copy_tensor *tensor = &transfer->tensors[at];
            if (tensor->dtype == EPF_FLOAT32)
                add_as(call, tensor, spare, EPF_FLOAT32);
            else if (tensor->dtype == EPF_BFLOAT16)
                add_as(call, tensor, spare, EPF_BFLOAT16);
            else
                add_as(call, tensor, spare, EPF_FLOAT16);
        }
    }
    return EPF_OK;
}

void epf_move_spare_rows_cpu(const epf_spare_rows *rows) {
    epf_byte_run run = epf_find_spare_rows(rows);
    memcpy(run.to, run.from, (size_t)run.bytes);
}

const epf_copier_backend epf_copier_cpu = {NULL, choose, announce, check, put, await, stage, add};
