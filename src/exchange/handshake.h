// The handshake of a step, for the CPU, the GPU and the network alike. Each of them only moves the
// words of protocol.h and waits for them; what the words say, and what follows, is decided here.
//
// 1. Begin. A rank advances its step counter, signals `finished` to its peers, and waits until they
//    have all finished epf_counter_prerequisite. Only then may it write to them.
// 2. Post. It sends each peer its counts and statistics, and signals its summary after them. A rank
//    that has rejected its arguments signals `refused` instead, and is done with the step.
// 3. Compare. It waits for each peer's summary or refusal, and reports what epf_compare_summary
//    finds. A different handle is the exception: that breaks the group, and a rank that refused or
//    has no routing compares no handles. Since all ranks must break or none, it is reported only if
//    nothing else was found.
//
// A broken rank signals nothing. It has left steps without a summary, which a later flag would pass
// off as refused. A masked rank is not awaited, and counts as making our call with no tokens.
#ifndef EPF_EXCHANGE_HANDSHAKE_H
#define EPF_EXCHANGE_HANDSHAKE_H

#include "exchange/step.h"

// What a rank reads as it begins a step or a half. Nothing in it depends on another load.
typedef struct epf_step_ctx {
    const epf_step *step;
    const epf_comm *comm;
    const epf_route *route;
    epf_step_counter counter;
    epf_route_header header; // only in a step that does not route
    uint64_t first_step;
} epf_step_ctx;

// Reads nothing, so it also suits a refused step, whose handle may be invalid.
EPF_INLINE epf_step_ctx epf_make_step_ctx(const epf_step *step, epf_step_counter counter) {
    epf_step_ctx ctx = {step, &step->comm, &step->route, counter, {0, 0, 0, 0}, 0};
    return ctx;
}

EPF_INLINE epf_step_ctx epf_load_step_ctx(const epf_step *step, epf_step_counter counter) {
    epf_step_ctx ctx = epf_make_step_ctx(step, counter);
    ctx.first_step = epf_own_state(&step->comm)->first_step;
    if (!step->routes)
        ctx.header = *step->route.header;
    return ctx;
}

EPF_INLINE bool epf_has_routing(const epf_step_ctx *ctx) {
    return ctx->step->routes || epf_route_is_filled(ctx->route, ctx->header, ctx->first_step);
}

// The same, for local work that is no step.
EPF_INLINE bool epf_handle_has_routing(const epf_step *step) {
    return epf_route_is_filled(&step->route, *step->route.header,
                               epf_own_state(&step->comm)->first_step);
}

// What a summary says of its sender's call. The last two are as in epf_summary, without the step.
typedef struct epf_step_key {
    uint64_t step, signature, detail;
} epf_step_key;

EPF_INLINE epf_step_key epf_own_key(const epf_step_ctx *ctx) {
    epf_step_key key = {ctx->counter.step, epf_signature(ctx->step->signature, ctx->counter),
                        (uint64_t)ctx->route->tokens};
    if (!ctx->step->routes)
        key.detail = epf_has_routing(ctx) ? epf_handle_detail(ctx->header.step) : EPF_NO_ROUTING;
    return key;
}

// `tokens` are those that the sender has for the reader, in a step that routes.
EPF_INLINE epf_summary epf_make_summary(epf_step_key key, int32_t tokens) {
    epf_summary summary = {epf_summary_flag(key.step, tokens),
                           epf_with_step(key.step, key.signature),
                           epf_with_step(key.step, key.detail),
                           {0, 0, 0, 0, 0, 0, 0}};
    return summary;
}

EPF_INLINE const epf_summary *epf_summary_from(const epf_step_ctx *ctx, int source) {
    return epf_summary_of(ctx->comm, ctx->counter.step, source);
}

// The arguments of a fault's report. The kind EPF_FAULT_KINDS stands for none.
typedef struct epf_mismatch {
    epf_fault_kind kind;
    int rank;
    int64_t first, second;
} epf_mismatch;

// For a `source` that has posted or refused, and whose summary's `flag` has just been acquired. A
// refusal may be of a later step, so the flag must be polled after seeing one.
EPF_INLINE epf_mismatch epf_compare_summary(const epf_step *step, epf_step_key own, int source,
                                            const epf_summary *theirs, uint64_t flag) {
    epf_mismatch found = {EPF_FAULT_KINDS, source, 0, 0};
    if (!epf_summary_is_ready(flag, own.step)) {
        found.kind = EPF_FAULT_PEER_REFUSED;
        return found;
    }
    uint64_t signature = theirs->signature & EPF_VALUE_MASK;
    uint64_t detail = theirs->detail & EPF_VALUE_MASK;
    bool same_call = signature == own.signature;
    found.first = (int64_t)(same_call ? detail : signature);
    found.second = (int64_t)(same_call ? own.detail : own.signature);
    if (!same_call)
        found.kind = EPF_FAULT_OTHER_CALL;
    else if (!step->routes && own.detail == EPF_NO_ROUTING)
        found.kind = EPF_FAULT_UNROUTED;
    else if (!step->routes && detail == EPF_NO_ROUTING)
        found.kind = EPF_FAULT_PEER_UNROUTED;
    else if (!step->routes && detail != own.detail)
        found.kind = EPF_FAULT_OTHER_HANDLE;
    return found;
}

// Whether one poll of a summary's three words, in any order, proves that epf_compare_summary would
// find nothing. A detail of zero proves nothing, since it might be fresh memory.
EPF_INLINE bool epf_summary_matches(const epf_step *step, epf_step_key own, uint64_t flag,
                                    uint64_t signature, uint64_t detail) {
    bool same_handle =
        detail == epf_with_step(own.step, own.detail) && detail && own.detail != EPF_NO_ROUTING;
    return epf_summary_is_ready(flag, own.step) &
           (signature == epf_with_step(own.step, own.signature)) & (step->routes | same_handle);
}

#endif
