// A whole low-latency call in one kernel: the phases of the send half, then those of the receive
// half. A block then waits for rows that other blocks of its grid send, so the launch is
// cooperative.
//
// With few tokens the grid has two rows of blocks, one for each half. The receiving blocks then
// load all that they can while the others send. Otherwise every block runs both halves.
#ifndef EPF_EXCHANGE_GPU_LL_WHOLE_CUH
#define EPF_EXCHANGE_GPU_LL_WHOLE_CUH

#include "exchange/gpu/ll/dispatch_receive.cuh"
#include "exchange/gpu/ll/dispatch_send.cuh"

struct whole_grid {
    epf_step step; // with the blocks of a row
    int rows;
};

// Two rows are faster while each own token has a block in a row, and no sending block has more than
// four of the `sent_tokens`.
static inline whole_grid plan_whole_grid(const epf_step *step, int64_t sent_tokens) {
    int half = step->blocks / 2;
    whole_grid grid = {*step,
                       half > 0 && step->route.tokens <= half && sent_tokens <= 4 * half ? 2 : 1};
    grid.step.blocks /= grid.rows;
    return grid;
}

template <typename SEND, typename RECEIVE>
struct whole_call {
    const epf_step *step;
    SEND send;
    RECEIVE receive;
    unsigned senders, receivers; // the blocks of a row that run each half

    // A graph must find the step counter in the cell where it left it. So the counter is advanced
    // there, by the last block to have read it.
    template <warp_role ROLE>
    EPF_MEMBER void run(int warp) {
        epf_step_counter *cell = counter_cell(step, step->counter_cell), counter = {};
        if (ROLE == PROTOCOL)
            counter = *cell;
        if (blockIdx.y == 0 && blockIdx.x < senders)
            send.template run<ROLE>(warp);
        if (ROLE == PROTOCOL && lane_id() == 0)
            whole_call_counter = epf_counter_advance(counter, step->kind);
        block_barrier(); // The block has sent, and has used all that it reads from the cell.

        unsigned last = gridDim.x * gridDim.y - 1, readers = UINT32_MAX;
        if (ROLE == INDEX && lane_id() == 0)
            readers = atomicInc(&epf_own_state(&step->comm)->counter_readers, last);
        if (blockIdx.y == gridDim.y - 1 && blockIdx.x < receivers)
            receive.template run<ROLE>(warp);
        if (ROLE == INDEX && readers == last)
            *cell = whole_call_counter;
    }
};

// ---- Dispatch, for the exchange's kernel and the layer's ----

struct whole_dispatch_args {
    send_plan send;
    receive_plan receive;
    epf_step step;
    epf_routing routing;
    epf_payload sent, received;
    epf_receipt receipt;
};

template <bool MAY_STAY>
using whole_dispatch_receive = ll_dispatch_receive<receive_link, true, true, MAY_STAY>;

template <bool MAY_STAY>
EPF_DEVICE whole_dispatch_receive<MAY_STAY> receive_half_of(const whole_dispatch_args &args) {
    return {{&args.step}, &args.step, &args.receipt, &args.received, &args.receive};
}

template <epf_dtype FORM, typename RECEIVE>
EPF_DEVICE void run_whole_dispatch(const whole_dispatch_args &args, RECEIVE receive) {
    const epf_step *step = &args.step;
    run_roles(whole_call<ll_dispatch_send<send_link, FORM, true>, RECEIVE>{
        step,
        {{step}, step, &args.routing, &args.sent, &args.send},
        receive,
        (unsigned)max(args.send.split.blocks, 1),
        gridDim.x});
}

// The kernel takes whole_dispatch_args, and then any of `first` and `second`.
static inline epf_status launch_whole_dispatch(const void *kernel, const epf_step *step,
                                               const epf_whole_dispatch *dispatch,
                                               const void *first, const void *second,
                                               epf_stream stream) {
    const epf_comm *comm = &step->comm;
    whole_grid grid = plan_whole_grid(step, step->route.tokens);
    whole_dispatch_args args = {plan_send(&grid.step, dispatch->sent),
                                plan_receive(&grid.step, dispatch->receipt,
                                             dispatch->routing->statistics_count,
                                             dispatch->received),
                                grid.step,
                                *dispatch->routing,
                                *dispatch->sent,
                                *dispatch->received,
                                *dispatch->receipt};
    EPF_TRY(epf_cuda_list_map(step, &args.routing, stream));
    const void *arguments[] = {&args, first, second};
    size_t shared_bytes =
        epf_max(send_link::shared_bytes(comm) + histogram_bytes(comm), recv_tables_bytes(comm));
    return epf_launch_cooperative(kernel, &grid.step, grid.rows, shared_bytes, arguments, stream);
}

#endif
