// The copier's CUDA back end. Only one small block ever waits, so the kernels that move weights can
// run beside any others.
#include "balance/copies/copier.h"
#include "balance/copies/rows.h"
#include "balance/copies/transfer.h"
#include "device/vector.cuh"
#include "exchange/gpu/waits.cuh"

// Loads that a thread has under way, so that few SMs fill the link.
constexpr int IN_FLIGHT = 8;

EPF_DEVICE uint64_t latest_step(const epf_comm *comm) {
    return epf_own_state(comm)->counters[0].step;
}

EPF_DEVICE char *buffer_of(const epf_copy_transfer &transfer, int rank) {
    return epf_mapped_segments(&transfer.comm)[rank] + epf_buffer_offset(&transfer, rank);
}

// The whole grid calls it.
EPF_DEVICE void copy_bytes(char *to, const char *from, int64_t bytes) {
    if (((uintptr_t)to | (uintptr_t)from | bytes) % EPF_VECTOR_BYTES) {
        FOR_EVERY (at, (int64_t)grid_thread(), bytes, grid_threads())
            to[at] = from[at];
        return;
    }
    constexpr int STEP = THREADS * EPF_VECTOR_BYTES;
    FOR_EVERY (first, (int64_t)blockIdx.x * IN_FLIGHT * STEP + threadIdx.x * EPF_VECTOR_BYTES,
               bytes, (int64_t)gridDim.x * IN_FLIGHT * STEP) {
        uint4 vectors[IN_FLIGHT] = {};
#pragma unroll
        for (int at = 0; at < IN_FLIGHT; at++)
            if (first + at * STEP < bytes)
                vectors[at] = load_once(from + first + at * STEP);
#pragma unroll
        for (int at = 0; at < IN_FLIGHT; at++)
            if (first + at * STEP < bytes)
                store_once(to + first + at * STEP, vectors[at]);
    }
}

EPF_KERNEL announce_buffer(EPF_ARGUMENT epf_copy_transfer transfer) {
    epf_announce_buffer(&transfer);
}

EPF_KERNEL check_copies(EPF_ARGUMENT epf_copy_transfer transfer) {
    const epf_comm *comm = &transfer.comm;
    if (!epf_check_copies(&transfer) && threadIdx.x == 0)
        report_fault(comm, latest_step(comm), EPF_FAULT_OTHER_COPIES, comm->rank, 0, 0);
}

// A block for each of EPF_COPY_PARTS.
EPF_KERNEL put_copies(EPF_ARGUMENT epf_copy_transfer transfer) {
    FOR_EVERY (spare, 0, epf_spare_count(&transfer), 1) {
        int slot = epf_own_source(&transfer, spare);
        if (slot < 0)
            continue;
        int rank = spare / transfer.spare_slots, place = spare % transfer.spare_slots;
        char *buffer = buffer_of(transfer, rank);
        FOR_EVERY (at, 0, transfer.count, 1) {
            const epf_copy_tensor &tensor = transfer.tensors[at];
            copy_bytes(epf_spare_in(buffer, &tensor, place), tensor.slots + slot * tensor.stride,
                       tensor.bytes);
        }
        block_barrier(); // The block's part is written, so its flag may follow it.
        if (threadIdx.x == 0) {
            uint64_t number = transfer.state->gathered[rank].number;
            release_fence();
            store_relaxed(epf_arrival_flags(buffer, place) + blockIdx.x, number);
        }
    }
}

EPF_KERNEL await_copies(EPF_ARGUMENT epf_copy_transfer transfer) {
    const epf_comm *comm = &transfer.comm;
    const epf_copier_state *state = transfer.state;
    FOR_EVERY (at, (int)threadIdx.x, transfer.spare_slots * EPF_COPY_PARTS, (int)blockDim.x) {
        int source = state->sources[comm->rank * transfer.spare_slots + at / EPF_COPY_PARTS];
        const uint64_t *flag = epf_arrival_flags(transfer.buffer, 0) + at;
        spin_state wait = {};
        while (source >= 0 && load_acquire(flag) != state->own.number)
            if (!keep_waiting(&wait, comm, latest_step(comm), epf_sender_of(&transfer, source)))
                return;
    }
}

EPF_KERNEL stage_gradients(EPF_ARGUMENT epf_copy_transfer transfer) {
    FOR_EVERY (place, 0, transfer.spare_slots, 1) {
        if (transfer.copies[transfer.comm.rank * transfer.spare_slots + place] < 0)
            continue;
        FOR_EVERY (at, 0, transfer.count, 1) {
            const epf_copy_tensor &tensor = transfer.tensors[at];
            char *to = epf_spare_in(transfer.buffer, &tensor, place);
            const char *from = tensor.gradients + place * tensor.bytes;
            if (to != from)
                copy_bytes(to, from, tensor.bytes);
        }
    }
}

EPF_KERNEL link_copies(EPF_ARGUMENT epf_copy_transfer transfer) {
    epf_link_copies(&transfer);
}

// Without ALIGNED, a vector holds only its first element.
template <epf_dtype DTYPE, bool ALIGNED>
EPF_DEVICE uint4 load_vector(const char *address) {
    if (ALIGNED)
        return load_once(address);
    return {DTYPE == EPF_FLOAT32 ? *(const uint32_t *)address : *(const uint16_t *)address};
}

template <epf_dtype DTYPE, bool ALIGNED>
EPF_DEVICE void add_copies(const epf_copy_transfer &transfer, const epf_copy_tensor &tensor,
                           int first_spare) {
    constexpr int VALUES = VECTOR_ELEMENTS<DTYPE>;
    constexpr int64_t STEP = ALIGNED ? EPF_VECTOR_BYTES : ELEMENT_BYTES<DTYPE>;
    char *own = tensor.slots + epf_own_source(&transfer, first_spare) * tensor.stride;
    FOR_EVERY (at, grid_thread() * STEP, tensor.bytes, grid_threads() * STEP) {
        float sums[VALUES], values[VALUES];
        unpack<DTYPE>(load_vector<DTYPE, ALIGNED>(own + at), sums);
        for (int spare = first_spare; spare >= 0; spare = transfer.state->next[spare]) {
            char *buffer = buffer_of(transfer, spare / transfer.spare_slots);
            const char *from = epf_spare_in(buffer, &tensor, spare % transfer.spare_slots);
            unpack<DTYPE>(load_vector<DTYPE, ALIGNED>(from + at), values);
#pragma unroll
            for (int value = 0; value < VALUES; value++)
                sums[value] += values[value];
        }
        uint4 packed = pack<DTYPE>(sums);
        if (ALIGNED)
            store_once(own + at, packed);
        else if (DTYPE == EPF_FLOAT32)
            *(uint32_t *)(own + at) = packed.x;
        else
            *(uint16_t *)(own + at) = (uint16_t)packed.x;
    }
}

template <epf_dtype DTYPE>
EPF_DEVICE void add_copies(const epf_copy_transfer &transfer, const epf_copy_tensor &tensor,
                           int first_spare) {
    if (tensor.aligned)
        add_copies<DTYPE, true>(transfer, tensor, first_spare);
    else
        add_copies<DTYPE, false>(transfer, tensor, first_spare);
}

EPF_KERNEL add_gradients(EPF_ARGUMENT epf_copy_transfer transfer) {
    FOR_EVERY (spare, 0, epf_spare_count(&transfer), 1) {
        FOR_EVERY (at, 0, transfer.state->is_first[spare] ? transfer.count : 0, 1) {
            const epf_copy_tensor &tensor = transfer.tensors[at];
            if (tensor.dtype == EPF_FLOAT32)
                add_copies<EPF_FLOAT32>(transfer, tensor, spare);
            else if (tensor.dtype == EPF_BFLOAT16)
                add_copies<EPF_BFLOAT16>(transfer, tensor, spare);
            else
                add_copies<EPF_FLOAT16>(transfer, tensor, spare);
        }
    }
}

EPF_KERNEL move_spare_rows(EPF_ARGUMENT epf_spare_rows rows) {
    epf_byte_run run = epf_find_spare_rows(&rows);
    copy_bytes(run.to, run.from, run.bytes);
}

epf_status epf_move_spare_rows_cuda(const epf_spare_rows *rows, epf_stream stream) {
    constexpr int MOST_BLOCKS = 256;
    int64_t blocks =
        epf_div_up(rows->spare_rows * rows->row_bytes, IN_FLIGHT * THREADS * EPF_VECTOR_BYTES);
    return launch_kernel("the spare slots' rows", move_spare_rows,
                         {epf_min(epf_max(blocks, 1), MOST_BLOCKS), THREADS}, stream, *rows);
}

static epf_status announce(const epf_copy_call *call, epf_stream stream) {
    return launch_kernel("the start of a transfer", announce_buffer, {1, THREADS}, stream,
                         call->transfer);
}

static epf_status check(const epf_copy_call *call, epf_stream stream) {
    return launch_kernel("the check of copies", check_copies, {1, THREADS}, stream, call->transfer);
}

static epf_status put(const epf_copy_call *call, epf_stream stream) {
    return launch_kernel("copies of experts", put_copies, {EPF_COPY_PARTS, THREADS}, stream,
                         call->transfer);
}

static epf_status await(const epf_copy_call *call, epf_stream stream) {
    return launch_kernel("the wait for copies", await_copies, {1, WARP}, stream, call->transfer);
}

static epf_status stage(const epf_copy_call *call, epf_stream stream) {
    return launch_kernel("the return of gradients", stage_gradients, {call->sms, THREADS}, stream,
                         call->transfer);
}

static epf_status add(const epf_copy_call *call, epf_stream stream) {
    EPF_TRY(
        launch_kernel("the order of copies", link_copies, {1, THREADS}, stream, call->transfer));
    return launch_kernel("the sum of gradients", add_gradients, {2 * call->sms, THREADS}, stream,
                         call->transfer);
}

static epf_status preload(void) {
    const void *kernels[] = {(const void *)announce_buffer, (const void *)check_copies,
                             (const void *)put_copies,      (const void *)await_copies,
                             (const void *)stage_gradients, (const void *)link_copies,
                             (const void *)add_gradients,   (const void *)move_spare_rows};
    EPF_TRY(epf_gpu_preload(EPF_KERNEL_LIST(kernels), 0));
    return epf_choose_copies_cuda_preload();
}

#ifndef __HIP_DEVICE_COMPILE__ // HIP would copy this table of host functions to the GPU.
const epf_copier_backend epf_copier_cuda = {
    preload, epf_choose_copies_cuda, announce, check, put, await, stage, add};
#endif
