// What a stage sees, and what it gives. One thread works on an item, and items run in any order or
// at once; a stage ends before the next begins, so nothing here needs a fence.
#ifndef EPF_EXCHANGE_HOST_STAGED_STAGE_CTX_H
#define EPF_EXCHANGE_HOST_STAGED_STAGE_CTX_H

#include "exchange/handshake.h"
#include "exchange/host_staged/stage_args.h"
#include "exchange/row_ref.h"

// Stages compile as device code for a GPU, and as plain C for the CPU.
#if defined(__CUDACC__) || defined(__HIP__)
#include "exchange/gpu/waits.cuh"
#define EPF_STAGE static __device__ __attribute__((unused))
#define EPF_GPU_OR_CPU(gpu, cpu) gpu
#else
#include "exchange/cpu/step_ctx.h"
#define EPF_STAGE static inline __attribute__((unused))
#define EPF_GPU_OR_CPU(gpu, cpu) cpu
#endif

typedef struct epf_stage_ctx {
    const epf_step *step;
    const epf_comm *comm;
    const epf_route *route;
    const epf_stage_args *args;
    const epf_node_map *map;
    epf_state *state;
    epf_step_counter counter;
    bool broken;
    bool live; // not broken, and in an HT step that has opened, not failed
} epf_stage_ctx;

// A stage's items come in groups: one for each rank or slot, or just one.
typedef struct epf_items {
    int64_t begin, end;
} epf_items;

typedef struct epf_row_copy {
    epf_row_ref from;
    bool from_input; // so it is quantised, if the payload asks for that
    int32_t count;
    epf_row_ref to[EPF_MAX_TOPK];
    uint32_t final; // a bit for each place in an output array
} epf_row_copy;

typedef struct epf_row_sum {
    char *to;    // NULL: nothing to do
    bool copies; // its one row, bit for bit
    epf_sum_terms terms;
} epf_row_sum;

EPF_STAGE epf_step_ctx epf_step_ctx_of(const epf_stage_ctx *ctx) {
    return epf_make_step_ctx(ctx->step, ctx->counter);
}

EPF_STAGE bool epf_stage_has_routing(const epf_stage_ctx *ctx) {
    return ctx->step->routes || epf_handle_has_routing(ctx->step);
}

EPF_STAGE void epf_stage_report(const epf_stage_ctx *ctx, epf_fault_kind kind, int rank) {
    epf_step_ctx step_ctx = epf_step_ctx_of(ctx);
    EPF_GPU_OR_CPU(report_fault(step_ctx.comm, step_ctx.counter.step, kind, rank, 0, 0),
                   epf_report(&step_ctx, kind, rank, 0, 0));
}

// These two return the value before. They are atomic on a GPU; the CPU runs a stage on one thread.
EPF_STAGE int32_t epf_stage_count(int32_t *counter) {
    return EPF_GPU_OR_CPU(atomicAdd(counter, 1), (*counter)++);
}

EPF_STAGE uint64_t epf_stage_add(uint64_t *counter, uint64_t amount) {
    return EPF_GPU_OR_CPU(atomicAdd((unsigned long long *)counter, (unsigned long long)amount),
                          (*counter += amount) - amount);
}

// For words that others use meanwhile: the load acquires, and the others are relaxed.
EPF_STAGE uint64_t epf_stage_load(const uint64_t *word) {
    return EPF_GPU_OR_CPU(load_acquire(word), __atomic_load_n(word, __ATOMIC_ACQUIRE));
}

EPF_STAGE void epf_stage_store(uint64_t *word, uint64_t value) {
    EPF_GPU_OR_CPU(store_relaxed(word, value), __atomic_store_n(word, value, __ATOMIC_RELAXED));
}

EPF_STAGE void epf_stage_set(uint32_t *flag) {
    EPF_GPU_OR_CPU(*(volatile uint32_t *)flag = 1, __atomic_store_n(flag, 1, __ATOMIC_RELAXED));
}

EPF_STAGE epf_stage_ctx epf_make_stage_ctx(const epf_step *step, const epf_stage_args *args) {
    epf_state *state = epf_own_state(&step->comm);
    bool broken = state->broken != 0;
    bool needs_opening = step->kind >= EPF_STEP_MEASURE && !args->ahead;
    epf_stage_ctx ctx = {step,
                         &step->comm,
                         &step->route,
                         args,
                         &args->map,
                         state,
                         args->ahead ? epf_counter_advance(*args->counter, step->kind)
                                     : *args->counter,
                         broken,
                         !broken && (!needs_opening || state->opened)};
    return ctx;
}

EPF_STAGE epf_items epf_items_of(int64_t begin, int64_t end) {
    epf_items items = {begin, end};
    return items;
}

// A broken rank's steps must not wait for the transport either.
EPF_STAGE void epf_set_async_abort(const epf_stage_ctx *ctx) {
    epf_stage_store(&ctx->args->async_error->cause, EPF_ASYNC_ABORTED);
}

EPF_STAGE void epf_mark_silent(const epf_stage_ctx *ctx, int rank) {
    ctx->comm->monitor->silent[rank] = 1;
    epf_stage_set(&epf_peer_health_of(ctx->comm, rank)->silent);
}

// A peer that the transport gave up on, or that has failed and sends nothing of worth.
EPF_STAGE void epf_report_lost(const epf_stage_ctx *ctx, int rank) {
    epf_mark_silent(ctx, rank);
    epf_stage_report(ctx, EPF_FAULT_TIMEOUT, rank);
}

EPF_STAGE char *epf_record(const epf_stage_args *args, char *message, int64_t number) {
    return message + args->prefix_bytes + number * args->record_bytes;
}

EPF_STAGE void epf_write_meta(const epf_stage_ctx *ctx, int64_t token,
                              const epf_choice *first_choice, int rank, char *place) {
    epf_fill_meta(ctx->comm, epf_choices_of(ctx->route, token), ctx->route->topk, (int32_t)token,
                  first_choice, rank, (epf_token_meta *)place);
}

// ---- Moves ----

EPF_STAGE void epf_copy_from_token(const epf_payload *payload, int64_t token, epf_row_copy *copy) {
    copy->from = epf_input_row(payload, (int32_t)token);
    copy->from_input = true;
}

EPF_STAGE void epf_copy_add_dst(epf_row_copy *copy, epf_row_ref ref, bool final) {
    copy->final |= (uint32_t) final << copy->count;
    copy->to[copy->count++] = ref;
}

// ---- Sums ----

EPF_STAGE void epf_row_sum_copy(epf_row_sum *total, const char *row) {
    total->copies = true;
    epf_add_term(&total->terms, row, 1.0f);
}

// The one row that this rank makes for a received token, as epf_sum describes it.
EPF_STAGE void epf_sum_recv_token(const epf_stage_ctx *ctx, int64_t recv_token,
                                  epf_row_sum *total) {
    epf_add_local_terms(ctx->step, &ctx->args->sum, recv_token, &total->terms);
    total->copies = ctx->args->sum.verbatim;
}

// The most rows that a received token returns to its home.
EPF_STAGE int epf_returned_rows(const epf_stage_ctx *ctx) {
    return ctx->args->sum.invariant ? ctx->route->topk : 1;
}

// Lists one of them, numbered across received tokens. Gives its slot at home, or -1 if it has none.
EPF_STAGE int epf_sum_returned(const epf_stage_ctx *ctx, int64_t returned, epf_row_sum *total) {
    const epf_sum *sum = &ctx->args->sum;
    if (!sum->invariant) {
        epf_sum_recv_token(ctx, returned, total);
        return ctx->route->recv_tokens[returned].ordinal;
    }
    int32_t row = ctx->route->recv_choices[returned].row;
    if (row < 0)
        return -1;
    epf_row_sum_copy(total, epf_row(sum->input, row));
    return (int)(returned % ctx->route->topk);
}

#endif
