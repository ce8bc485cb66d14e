// The rules other than round robin, on the host.
//
// A rule that shares counts has four stages: count this rank's tokens of each expert, gather all
// ranks' counts in a step of the group, solve for each slot's rows, and map tokens to slots. Every
// rank solves the same problem alike, so nothing but the counts travels.
#ifndef EPF_BALANCE_ROUTE_RULES_H
#define EPF_BALANCE_ROUTE_RULES_H

#include "balance/route/balancer.h"
#include "balance/route/rule_call.h"

EPF_BEGIN_C

struct epf_step;

// Its functions are called with the device entered.
struct epf_rule_backend {
    epf_status (*route_fixed)(const epf_rule_call *call, epf_stream stream);
    epf_status (*count)(const epf_rule_call *call, epf_stream stream);
    epf_status (*solve)(const epf_rule_call *call, epf_stream stream);
    epf_status (*map)(const epf_rule_call *call, epf_stream stream);
    // Optional: all stages of the shared rule at once, among ranks that map each other's memory.
    epf_status (*share_and_route)(const epf_rule_call *call, const struct epf_step *step,
                                  epf_stream stream);
};

extern const epf_rule_backend epf_rules_cpu;

// A copier's, in place of the back end's `solve`. It writes `earlier`, `slot_rows` and `copies`.
typedef struct epf_rule_solver {
    epf_status (*solve)(void *context, const epf_rule_call *call, epf_stream stream);
    void *context;
    epf_copied_rows copies;
    uint64_t tag; // ranks must agree on it
} epf_rule_solver;

// ---- step.c ----

// epf_balancer_route with EPF_RULE_SPLIT. Unless `status` is EPF_OK, it only refuses its step.
epf_status epf_route_with_solver(epf_balancer *balancer, const epf_balancer_route_args *args,
                                 const epf_rule_solver *solver, epf_status status,
                                 epf_stream stream);

// epf_balancer_gate, or without a `gate` epf_balancer_route, as the start of a longer call: a step
// that fails leaves its fault in the group. Unless `status` is EPF_OK, it only refuses its step.
epf_status epf_route_in_layer(epf_balancer *balancer, const epf_gate_args *gate,
                              const epf_balancer_route_args *args, epf_status status,
                              epf_stream stream);

// ---- rules.c ----

typedef struct epf_rule_request {
    epf_balancer_route_args args;
    const epf_gate_problem *gate;  // or NULL
    const epf_rule_solver *solver; // or NULL
    bool leaves_faults;
} epf_rule_request;

static inline bool epf_shares_counts(epf_replica_rule rule) {
    return rule == EPF_RULE_SHARED || rule == EPF_RULE_SPLIT;
}

static inline bool epf_can_solve_steps(const epf_balancer_config *config) {
    return config->slots <= EPF_MAX_SOLVED_SLOTS && config->ranks <= EPF_MAX_SOLVED_RANKS;
}

// What EPF_RULE_AUTO stands for. `group` may be NULL.
epf_replica_rule epf_automatic_rule(const epf_balancer *balancer, const epf_group *group,
                                    epf_regime regime);

// Of checked arguments.
epf_balancer_call epf_call_on_ids(const epf_balancer *balancer,
                                  const epf_balancer_route_args *args);
epf_rule_call epf_make_rule_call(const epf_balancer *balancer, const epf_balancer_route_args *args);

// `status` is that of the checks so far, which are those that round robin makes.
epf_status epf_route_by_rule(const epf_balancer *balancer, const epf_rule_request *request,
                             epf_status status, epf_stream stream);

// ---- rule_table.c ----

size_t epf_rule_table_bytes(const epf_balancer_config *config);
epf_rule_table epf_rule_table_at(const epf_balancer_config *config, const void *memory);
// `plan` has been checked, and `memory` starts as zeros.
epf_status epf_build_rule_table(const epf_balancer *balancer, int layer, const int32_t *plan,
                                void *memory);

// ---- rules_cpu.c ----

size_t epf_rules_cpu_scratch_bytes(const epf_balancer_config *config);

EPF_END_C
#endif
