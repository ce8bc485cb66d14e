// The heaviest rank's load alone is too flat a guide: many useful moves leave it as it is. So the
// search lowers a penalty, the sum over ranks of the squared load above a level. It takes the move
// with most *relief* (fall in the penalty) per slot rewritten, and keeps the best placement seen.
#include "balance/planner/repair.h"

#include <math.h>

// No weights move to come closer to the bound than this, or to gain less than MIN_GAIN.
#define TOLERANCE 1e-3
#define MIN_GAIN 1e-4
// A move must take this part of the heaviest rank's penalty off the whole.
#define MIN_RELIEF 0.01
// A move that rewrites no further slot counts as this much of one.
#define FREE_COST 0.5
// A move's search costs as much as the slots that it looks at, and there can be as many moves as
// slots. So it looks at no more than the work that is left over MOVES_AHEAD, or at LEAST_SLICE
// slots, and at the whole domain only if that finds nothing. It ends once it has done twice WORK.
// Work is counted in slots, not in time, so that all ranks make the same plan. Layers of up to 800
// slots are always searched whole.
#define WORK 2500000
#define MOVES_AHEAD 1000
#define LEAST_SLICE 256
// Whatever its slice, a move takes one more unit of work for this many slots of the domain.
#define SLOTS_PER_UNIT 32
// The relief on more replicas' ranks than this is estimated from this many.
#define MOST_REPLICAS 64

typedef struct repair {
    epf_placement *plan;
    double level;
    int32_t max_moved;
    bool swaps_only; // set by the first split, which a reassignment would only undo
    int64_t work;    // what is left
    int32_t slice;   // counts the slices that were searched, round robin
} repair;

// `slot` takes `expert`, and with an `other` slot, hands it its own expert in return.
typedef struct local_move {
    int32_t slot, other, expert;
    double score;
} local_move;

static double penalty(const repair *state, double load) {
    double excess = load - state->level;
    excess = (excess + fabs(excess)) / 2;
    return excess * excess;
}

// How far the penalty falls if `shift` is added to the load of every replica of `expert`.
static double relief_of_shift(const repair *state, int32_t expert, double shift) {
    const epf_placement *plan = state->plan;
    double relief = 0;
    int32_t slot = plan->first_replica[expert];
    for (int32_t seen = 0; slot != EPF_NO_SLOT && seen < MOST_REPLICAS; seen++) {
        double load = plan->rank_load[plan->slot_rank[slot]];
        relief += penalty(state, load) - penalty(state, load + shift);
        slot = plan->next_replica[slot];
    }
    return slot == EPF_NO_SLOT ? relief : relief * plan->replicas[expert] / MOST_REPLICAS;
}

// One side of reassigning a slot to another expert: a load on the slot's rank, and the relief
// elsewhere. Where both experts share a rank, the sides understate the relief, which is safe.
typedef struct side {
    double load, relief;
} side;

// All replicas of an expert give the same relief elsewhere, so `vacate` works it out once for each
// expert. This must come between a change of the plan and the next `vacate`.
static void forget_reliefs(const repair *state, int32_t first_slot, int32_t end_slot) {
    const epf_placement *plan = state->plan;
    for (int32_t slot = first_slot; slot < end_slot; slot++)
        if (plan->slot_expert[slot] != EPF_NO_EXPERT)
            plan->scratch.spare_reliefs[plan->slot_expert[slot]] = NAN;
}

// `load` is what the rank is left with. An expert in the slot must have another replica.
static side vacate(const repair *state, int32_t slot) {
    const epf_placement *plan = state->plan;
    int32_t expert = plan->slot_expert[slot];
    double load = plan->rank_load[plan->slot_rank[slot]];
    if (expert == EPF_NO_EXPERT)
        return (side){load, penalty(state, load)};
    double rise = plan->slot_load[slot] / (plan->replicas[expert] - 1);
    double *elsewhere = &plan->scratch.spare_reliefs[expert];
    if (isnan(*elsewhere))
        *elsewhere = relief_of_shift(state, expert, rise);
    return (side){load - plan->slot_load[slot], *elsewhere + penalty(state, load + rise)};
}

// `load` is what the expert's new replica brings.
static side replicate(const repair *state, int32_t expert) {
    const epf_placement *plan = state->plan;
    double share = plan->load[expert] / (plan->replicas[expert] + 1);
    if (plan->replicas[expert] == 0)
        return (side){share, 0};
    double old_share = plan->slot_load[plan->first_replica[expert]];
    return (side){share, relief_of_shift(state, expert, share - old_share)};
}

static double relief_of_reassignment(const repair *state, side vacated, side replica) {
    return vacated.relief + replica.relief - penalty(state, vacated.load + replica.load);
}

// What putting `expert`, which is not on the slot's rank, into `slot` adds to `plan->moved`.
static int32_t cost_of(const epf_placement *plan, int32_t slot, int32_t expert) {
    int32_t rank = plan->slot_rank[slot];
    const epf_replica_count *leaving = epf_placement_count(plan, rank, plan->slot_expert[slot]);
    return (epf_placement_count(plan, rank, expert)->before == 0) -
           (leaving->now > leaving->before);
}

static double price_of(int32_t cost) {
    return cost > 0 ? cost : FREE_COST;
}

static void consider(const repair *state, local_move *best, local_move candidate, double relief) {
    const epf_placement *plan = state->plan;
    int32_t cost = cost_of(plan, candidate.slot, candidate.expert);
    if (candidate.other != EPF_NO_SLOT)
        cost += cost_of(plan, candidate.other, plan->slot_expert[candidate.slot]);
    double price = price_of(cost);
    if (relief <= best->score * price || plan->moved + cost > state->max_moved)
        return;
    if (candidate.other == EPF_NO_SLOT
            ? epf_placement_holds(plan, plan->slot_rank[candidate.slot], candidate.expert)
            : !epf_placement_can_swap(plan, candidate.slot, candidate.other))
        return;
    *best = candidate;
    best->score = relief / price;
}

// How far two ranks may lie to either side of `middle` and have less than `allowed` penalty.
static double widest_spread(const repair *state, double middle, double allowed) {
    double excess = middle - state->level;
    if (allowed <= 2 * penalty(state, middle))
        return 0;
    return allowed < 4 * penalty(state, middle) ? sqrt(allowed / 2 - excess * excess)
                                                : sqrt(allowed) - excess;
}

static void consider_swaps(const repair *state, int32_t heavy, int32_t light, local_move *best) {
    const epf_placement *plan = state->plan;
    // Each rank that is still as it was pays for one slot; the other may pay nothing.
    int32_t cost = (plan->new_replicas[heavy] == 0) + (plan->new_replicas[light] == 0);
    if (plan->moved + cost > state->max_moved)
        return;
    double middle = (plan->rank_load[heavy] + plan->rank_load[light]) / 2;
    double before = penalty(state, plan->rank_load[heavy]) + penalty(state, plan->rank_load[light]);
    double widest = widest_spread(state, middle, before - best->score * price_of(cost));
    if (widest <= 0)
        return;
    int32_t first = plan->first_slot[light], end = plan->first_slot[light + 1];
    for (int32_t slot = plan->first_slot[heavy]; slot < plan->first_slot[heavy + 1]; slot++) {
        double ideal_load = plan->slot_load[slot] - (plan->rank_load[heavy] - middle);
        for (int32_t other = first; other < end; other++) {
            double spread = fabs(plan->slot_load[other] - ideal_load);
            if (spread < widest)
                consider(state, best, (local_move){slot, other, plan->slot_expert[other], 0},
                         before - penalty(state, middle + spread) -
                             penalty(state, middle - spread));
        }
    }
}

// Considers reassigning each spare replica in a run of slots to each of `experts`.
static void consider_reassignments(const repair *state, int32_t first_slot, int32_t end_slot,
                                   const int32_t *experts, int32_t expert_count, local_move *best) {
    const epf_placement *plan = state->plan;
    int32_t *spares = plan->scratch.spare_slots, spare_count = 0;
    for (int32_t slot = first_slot; slot < end_slot; slot++) {
        spares[spare_count] = slot;
        spare_count +=
            (plan->replicas[plan->slot_expert[slot]] > 1) &
            (plan->moved < state->max_moved || plan->new_replicas[plan->slot_rank[slot]] > 0);
    }
    if (spare_count == 0)
        return;
    double *loads = plan->scratch.new_loads, *reliefs = plan->scratch.new_reliefs;
    double most_relief = 0;
    for (int32_t at = 0; at < expert_count; at++) {
        side replica = replicate(state, experts[at]);
        loads[at] = replica.load;
        reliefs[at] = replica.relief;
        most_relief = replica.relief > most_relief ? replica.relief : most_relief;
    }
    forget_reliefs(state, first_slot, end_slot);
    for (const int32_t *slot = spares; slot < spares + spare_count; slot++) {
        side vacated = vacate(state, *slot);
        if (vacated.relief + most_relief <= best->score * FREE_COST)
            continue;
        for (int32_t at = 0; at < expert_count; at++) {
            double relief = relief_of_reassignment(state, vacated, (side){loads[at], reliefs[at]});
            if (relief > best->score * FREE_COST)
                consider(state, best, (local_move){*slot, EPF_NO_SLOT, experts[at], 0}, relief);
        }
    }
}

// One of `parts` runs of the domain's ranks, with one of as many runs of its experts.
static epf_domain slice_of(const epf_placement *plan, const epf_domain *domain, int32_t part,
                           int32_t parts) {
    int32_t first = domain->first_rank + epf_run_start(epf_domain_ranks(domain), parts, part);
    int32_t end = domain->first_rank + epf_run_start(epf_domain_ranks(domain), parts, part + 1);
    int32_t skipped = epf_run_start(domain->expert_count, parts, part);
    return (epf_domain){.first_rank = first,
                        .end_rank = end,
                        .first_slot = plan->first_slot[first],
                        .end_slot = plan->first_slot[end],
                        .experts = domain->experts + skipped,
                        .expert_count =
                            epf_run_start(domain->expert_count, parts, part + 1) - skipped};
}

// Makes the best move that involves the heaviest rank; false if none is worth making.
static bool relieve_heaviest(repair *state) {
    epf_placement *plan = state->plan;
    int32_t heavy = epf_placement_heaviest(plan, &plan->whole);
    int32_t first = plan->first_slot[heavy], end = plan->first_slot[heavy + 1];
    const epf_domain *domain = &plan->domains[plan->rank_domain[heavy]];
    int64_t most_slots = epf_max(state->work / MOVES_AHEAD, LEAST_SLICE);
    int32_t parts = (int32_t)epf_min(epf_div_up(epf_domain_slots(domain), most_slots),
                                     epf_domain_ranks(domain));
    local_move best = {.slot = EPF_NO_SLOT,
                       .score = MIN_RELIEF * penalty(state, plan->rank_load[heavy])};
    for (int32_t tried = 0; tried < parts && best.slot == EPF_NO_SLOT; tried++) {
        epf_domain slice = slice_of(plan, domain, state->slice++ % parts, parts);
        state->work -= epf_domain_slots(&slice) + epf_domain_slots(domain) / SLOTS_PER_UNIT;
        if (!state->swaps_only) {
            consider_reassignments(state, first, end, slice.experts, slice.expert_count, &best);
            consider_reassignments(state, slice.first_slot, slice.end_slot,
                                   &plan->slot_expert[first],
                                   epf_min(end - first, domain->expert_count), &best);
        }
        for (int32_t rank = slice.first_rank; rank < slice.end_rank; rank++)
            consider_swaps(state, heavy, rank, &best);
    }
    if (best.slot == EPF_NO_SLOT)
        return false;
    if (best.other == EPF_NO_SLOT)
        epf_placement_set(plan, best.slot, best.expert);
    else
        epf_placement_swap(plan, best.slot, best.other);
    return true;
}

// Escapes a local optimum: the heaviest rank's heaviest replica is split further, at the cost of an
// expert whose replicas stay lighter than it was, even if the penalty rises until swaps follow.
static bool split_heaviest_replica(const repair *state) {
    epf_placement *plan = state->plan;
    int32_t heavy = epf_placement_heaviest(plan, &plan->whole), heaviest = plan->first_slot[heavy];
    const epf_domain *domain = &plan->domains[plan->rank_domain[heavy]];
    for (int32_t slot = heaviest; slot < plan->first_slot[heavy + 1]; slot++)
        if (plan->slot_load[slot] > plan->slot_load[heaviest])
            heaviest = slot;
    int32_t expert = plan->slot_expert[heaviest], best = EPF_NO_SLOT;
    side replica = replicate(state, expert);
    double most_relief = -INFINITY;
    forget_reliefs(state, domain->first_slot, domain->end_slot);
    for (int32_t slot = domain->first_slot; slot < domain->end_slot; slot++) {
        int32_t occupant = plan->slot_expert[slot];
        if (plan->load[occupant] >= plan->slot_load[heaviest] * (plan->replicas[occupant] - 1) ||
            epf_placement_holds(plan, plan->slot_rank[slot], expert) ||
            plan->moved + cost_of(plan, slot, expert) > state->max_moved)
            continue;
        double relief = relief_of_reassignment(state, vacate(state, slot), replica);
        if (relief > most_relief) {
            best = slot;
            most_relief = relief;
        }
    }
    if (best != EPF_NO_SLOT)
        epf_placement_set(plan, best, expert);
    return best != EPF_NO_SLOT;
}

// Gives `slot` to the expert that relieves most, among those that its rank has fewest of.
static void refill(const repair *state, int32_t slot) {
    epf_placement *plan = state->plan;
    int32_t rank = plan->slot_rank[slot], best = EPF_NO_EXPERT, fewest = INT32_MAX;
    const epf_domain *domain = &plan->domains[plan->rank_domain[rank]];
    forget_reliefs(state, slot, slot + 1);
    side vacated = vacate(state, slot);
    double most_relief = 0;
    for (int32_t at = 0; at < domain->expert_count; at++) {
        int32_t expert = domain->experts[at], held = epf_placement_count(plan, rank, expert)->now;
        if (held > fewest)
            continue;
        double relief = relief_of_reassignment(state, vacated, replicate(state, expert));
        if (held < fewest || relief > most_relief) {
            best = expert;
            fewest = held;
            most_relief = relief;
        }
    }
    if (fewest == 0 || plan->slot_expert[slot] == EPF_NO_EXPERT)
        epf_placement_set(plan, slot, best);
}

static bool is_duplicate(const epf_placement *plan, int32_t slot) {
    return epf_placement_count(plan, plan->slot_rank[slot], plan->slot_expert[slot])->now > 1;
}

void epf_repair_improve(epf_placement *plan, int32_t max_moved, double bound) {
    repair state = {.plan = plan, .level = bound, .work = WORK};
    for (int32_t slot = 0; slot < plan->slots && plan->moved < max_moved; slot++)
        if (is_duplicate(plan, slot))
            refill(&state, slot);

    int32_t *best = plan->scratch.slot_map;
    double goal = bound * (1 + TOLERANCE), best_peak = epf_placement_peak(plan, &plan->whole);
    state.max_moved = epf_max(max_moved, plan->moved);
    epf_placement_save(plan, &plan->whole, best);
    for (int32_t round = 0; round < 2 * plan->slots && best_peak > goal && state.work > -WORK;
         round++) {
        if (!relieve_heaviest(&state)) {
            if (plan->moved >= state.max_moved || !split_heaviest_replica(&state))
                break;
            state.swaps_only = true;
        }
        double peak = epf_placement_peak(plan, &plan->whole);
        if (peak < best_peak - MIN_GAIN) {
            best_peak = peak;
            epf_placement_save(plan, &plan->whole, best);
        }
    }
    epf_placement_restore(plan, &plan->whole, best);
}

// An empty slot if there is one, since it must be written anyway; then a duplicate; then a spare.
static void restore_expert(const repair *state, int32_t expert) {
    epf_placement *plan = state->plan;
    const epf_domain *domain = &plan->domains[plan->expert_domain[expert]];
    side replica = replicate(state, expert);
    int32_t best = EPF_NO_SLOT, best_kind = 0;
    double most_relief = 0;
    forget_reliefs(state, domain->first_slot, domain->end_slot);
    for (int32_t slot = domain->first_slot; slot < domain->end_slot; slot++) {
        int32_t occupant = plan->slot_expert[slot];
        if (occupant != EPF_NO_EXPERT && plan->replicas[occupant] == 1)
            continue;
        int32_t kind = occupant == EPF_NO_EXPERT ? 3 : is_duplicate(plan, slot) ? 2 : 1;
        if (kind < best_kind)
            continue;
        double relief = relief_of_reassignment(state, vacate(state, slot), replica);
        if (kind > best_kind || relief > most_relief) {
            best = slot;
            best_kind = kind;
            most_relief = relief;
        }
    }
    epf_placement_set(plan, best, expert);
}

void epf_repair_begin(epf_placement *plan, const int32_t *node_of) {
    epf_placement_constrain(plan, node_of);
    int32_t *kept = plan->scratch.slot_map;
    for (int32_t slot = 0; slot < plan->slots; slot++) {
        int32_t expert = plan->previous[slot];
        bool in_domain = expert != EPF_NO_EXPERT &&
                         plan->expert_domain[expert] == plan->rank_domain[plan->slot_rank[slot]];
        kept[slot] = in_domain ? expert : EPF_NO_EXPERT;
    }
    epf_placement_assign(plan, kept);

    // At level 0 every rank has a penalty, so the lightest ones attract the heaviest experts.
    repair state = {.plan = plan, .level = 0};
    epf_heap missing = {plan->scratch.by_expert, 0};
    for (int32_t expert = 0; expert < plan->experts; expert++)
        if (plan->replicas[expert] == 0)
            epf_heap_push(&missing, -plan->load[expert], expert);
    while (missing.count > 0)
        restore_expert(&state, epf_heap_pop(&missing).id);
    for (int32_t slot = 0; slot < plan->slots; slot++)
        if (plan->slot_expert[slot] == EPF_NO_EXPERT)
            refill(&state, slot);
}
