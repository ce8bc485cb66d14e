// The heaviest rank's load alone is too flat a guide: many useful moves leave it as it is. So the
// search lowers the *strain*, the sum over ranks of the squared load above a level, and takes the
// move that lowers it most for each slot rewritten. It keeps the best placement that it passes.
#include "balance/planner/repair.h"

#include <math.h>

// No weights move to come closer to the bound than this, or to gain less than MIN_GAIN.
#define TOLERANCE 1e-3
#define MIN_GAIN 1e-4
// A move must take this part of the heaviest rank's strain off the whole.
#define MIN_RELIEF 0.01
// A move that rewrites no further slot counts as this much of one.
#define FREE_COST 0.5
// A move's search costs as much as the slots that it looks at, and there can be as many moves as
// slots. So it looks at no more than the work that is left over MOVES_AHEAD, or at LEAST_WINDOW
// slots, and at the whole zone only if that finds nothing. It ends once it has done twice WORK.
// Work is counted in slots, not in time, so that all ranks make the same plan. Layers of up to 800
// slots are always searched whole.
#define WORK 2500000
#define MOVES_AHEAD 1000
#define LEAST_WINDOW 256
// Whatever its window, a move takes one more unit of work for this many slots of the zone.
#define SLOTS_PER_UNIT 32
// The relief on more replicas' ranks than this is estimated from this many.
#define MOST_REPLICAS 64

typedef struct repair {
    epf_board *board;
    double level;
    int32_t max_moved;
    bool swaps_only; // set by the first split, which a handover would only undo
    int64_t work;    // what is left
    int32_t window;  // counts the windows that were searched, which take turns
} repair;

// `slot` takes `expert`, and with an `other` slot, hands it its own expert in return.
typedef struct move {
    int32_t slot, other, expert;
    double worth;
} move;

static double strain(const repair *state, double load) {
    double excess = load - state->level;
    excess = (excess + fabs(excess)) / 2;
    return excess * excess;
}

// How far the strain falls if `shift` is added to the load of every replica of `expert`.
static double relief_of_shift(const repair *state, int32_t expert, double shift) {
    const epf_board *board = state->board;
    double relief = 0;
    int32_t slot = board->first_replica[expert];
    for (int32_t seen = 0; slot != EPF_NO_SLOT && seen < MOST_REPLICAS; seen++) {
        double load = board->rank_load[board->slot_rank[slot]];
        relief += strain(state, load) - strain(state, load + shift);
        slot = board->next_replica[slot];
    }
    return slot == EPF_NO_SLOT ? relief : relief * board->replicas[expert] / MOST_REPLICAS;
}

// One side of handing a slot to another expert: a load on the slot's rank, and the relief
// elsewhere. Where both experts share a rank, the sides understate the relief, which is safe.
typedef struct side {
    double load, relief;
} side;

// All replicas of an expert give the same relief elsewhere, so `vacate` works it out once for each
// expert. This must come between a change of the board and the next `vacate`.
static void forget_reliefs(const repair *state, int32_t first_slot, int32_t end_slot) {
    const epf_board *board = state->board;
    for (int32_t slot = first_slot; slot < end_slot; slot++)
        if (board->slot_expert[slot] != EPF_NO_EXPERT)
            board->scratch.spare_reliefs[board->slot_expert[slot]] = NAN;
}

// `load` is what the rank is left with. An expert in the slot must have another replica.
static side vacate(const repair *state, int32_t slot) {
    const epf_board *board = state->board;
    int32_t expert = board->slot_expert[slot];
    double load = board->rank_load[board->slot_rank[slot]];
    if (expert == EPF_NO_EXPERT)
        return (side){load, strain(state, load)};
    double rise = board->slot_load[slot] / (board->replicas[expert] - 1);
    double *elsewhere = &board->scratch.spare_reliefs[expert];
    if (isnan(*elsewhere))
        *elsewhere = relief_of_shift(state, expert, rise);
    return (side){load - board->slot_load[slot], *elsewhere + strain(state, load + rise)};
}

// `load` is what the expert's new replica brings.
static side replicate(const repair *state, int32_t expert) {
    const epf_board *board = state->board;
    double share = board->load[expert] / (board->replicas[expert] + 1);
    if (board->replicas[expert] == 0)
        return (side){share, 0};
    double old_share = board->slot_load[board->first_replica[expert]];
    return (side){share, relief_of_shift(state, expert, share - old_share)};
}

static double relief_of_handover(const repair *state, side vacated, side replica) {
    return vacated.relief + replica.relief - strain(state, vacated.load + replica.load);
}

// What putting `expert`, which is not on the slot's rank, into `slot` adds to `board->moved`.
static int32_t cost_of(const epf_board *board, int32_t slot, int32_t expert) {
    int32_t rank = board->slot_rank[slot];
    const epf_holding *leaving = epf_board_holding(board, rank, board->slot_expert[slot]);
    return (epf_board_holding(board, rank, expert)->before == 0) - (leaving->now > leaving->before);
}

static double price_of(int32_t cost) {
    return cost > 0 ? cost : FREE_COST;
}

static void offer(const repair *state, move *best, move candidate, double relief) {
    const epf_board *board = state->board;
    int32_t cost = cost_of(board, candidate.slot, candidate.expert);
    if (candidate.other != EPF_NO_SLOT)
        cost += cost_of(board, candidate.other, board->slot_expert[candidate.slot]);
    double price = price_of(cost);
    if (relief <= best->worth * price || board->moved + cost > state->max_moved)
        return;
    if (candidate.other == EPF_NO_SLOT
            ? epf_board_holds(board, board->slot_rank[candidate.slot], candidate.expert)
            : !epf_board_can_swap(board, candidate.slot, candidate.other))
        return;
    *best = candidate;
    best->worth = relief / price;
}

// How far two ranks may lie to either side of `middle` and have less than `allowed` strain.
static double widest_spread(const repair *state, double middle, double allowed) {
    double excess = middle - state->level;
    if (allowed <= 2 * strain(state, middle))
        return 0;
    return allowed < 4 * strain(state, middle) ? sqrt(allowed / 2 - excess * excess)
                                               : sqrt(allowed) - excess;
}

static void offer_swaps(const repair *state, int32_t heavy, int32_t light, move *best) {
    const epf_board *board = state->board;
    // Each rank that is still as it was pays for one slot; the other may pay nothing.
    int32_t cost = (board->arrivals[heavy] == 0) + (board->arrivals[light] == 0);
    if (board->moved + cost > state->max_moved)
        return;
    double middle = (board->rank_load[heavy] + board->rank_load[light]) / 2;
    double before = strain(state, board->rank_load[heavy]) + strain(state, board->rank_load[light]);
    double widest = widest_spread(state, middle, before - best->worth * price_of(cost));
    if (widest <= 0)
        return;
    int32_t first = board->first_slot[light], end = board->first_slot[light + 1];
    for (int32_t slot = board->first_slot[heavy]; slot < board->first_slot[heavy + 1]; slot++) {
        double ideal_load = board->slot_load[slot] - (board->rank_load[heavy] - middle);
        for (int32_t other = first; other < end; other++) {
            double spread = fabs(board->slot_load[other] - ideal_load);
            if (spread < widest)
                offer(state, best, (move){slot, other, board->slot_expert[other], 0},
                      before - strain(state, middle + spread) - strain(state, middle - spread));
        }
    }
}

// Offers each spare replica in a run of slots to each of `experts`.
static void offer_handovers(const repair *state, int32_t first_slot, int32_t end_slot,
                            const int32_t *experts, int32_t expert_count, move *best) {
    const epf_board *board = state->board;
    int32_t *spares = board->scratch.spare_slots, spare_count = 0;
    for (int32_t slot = first_slot; slot < end_slot; slot++) {
        spares[spare_count] = slot;
        spare_count +=
            (board->replicas[board->slot_expert[slot]] > 1) &
            (board->moved < state->max_moved || board->arrivals[board->slot_rank[slot]] > 0);
    }
    if (spare_count == 0)
        return;
    double *loads = board->scratch.new_loads, *reliefs = board->scratch.new_reliefs;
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
        if (vacated.relief + most_relief <= best->worth * FREE_COST)
            continue;
        for (int32_t at = 0; at < expert_count; at++) {
            double relief = relief_of_handover(state, vacated, (side){loads[at], reliefs[at]});
            if (relief > best->worth * FREE_COST)
                offer(state, best, (move){*slot, EPF_NO_SLOT, experts[at], 0}, relief);
        }
    }
}

// One of `parts` runs of the zone's ranks, with one of as many runs of its experts.
static epf_zone window_of(const epf_board *board, const epf_zone *zone, int32_t part,
                          int32_t parts) {
    int32_t first = zone->first_rank + epf_run_start(epf_zone_ranks(zone), parts, part);
    int32_t end = zone->first_rank + epf_run_start(epf_zone_ranks(zone), parts, part + 1);
    int32_t skipped = epf_run_start(zone->expert_count, parts, part);
    return (epf_zone){.first_rank = first,
                      .end_rank = end,
                      .first_slot = board->first_slot[first],
                      .end_slot = board->first_slot[end],
                      .experts = zone->experts + skipped,
                      .expert_count = epf_run_start(zone->expert_count, parts, part + 1) - skipped};
}

// Makes the best move that involves the heaviest rank; false if none is worth making.
static bool relieve_heaviest(repair *state) {
    epf_board *board = state->board;
    int32_t heavy = epf_board_heaviest(board, &board->whole);
    int32_t first = board->first_slot[heavy], end = board->first_slot[heavy + 1];
    const epf_zone *zone = &board->zones[board->rank_zone[heavy]];
    int64_t most_slots = epf_max(state->work / MOVES_AHEAD, LEAST_WINDOW);
    int32_t parts =
        (int32_t)epf_min(epf_div_up(epf_zone_slots(zone), most_slots), epf_zone_ranks(zone));
    move best = {.slot = EPF_NO_SLOT, .worth = MIN_RELIEF * strain(state, board->rank_load[heavy])};
    for (int32_t tried = 0; tried < parts && best.slot == EPF_NO_SLOT; tried++) {
        epf_zone window = window_of(board, zone, state->window++ % parts, parts);
        state->work -= epf_zone_slots(&window) + epf_zone_slots(zone) / SLOTS_PER_UNIT;
        if (!state->swaps_only) {
            offer_handovers(state, first, end, window.experts, window.expert_count, &best);
            offer_handovers(state, window.first_slot, window.end_slot, &board->slot_expert[first],
                            epf_min(end - first, zone->expert_count), &best);
        }
        for (int32_t rank = window.first_rank; rank < window.end_rank; rank++)
            offer_swaps(state, heavy, rank, &best);
    }
    if (best.slot == EPF_NO_SLOT)
        return false;
    if (best.other == EPF_NO_SLOT)
        epf_board_set(board, best.slot, best.expert);
    else
        epf_board_swap(board, best.slot, best.other);
    return true;
}

// The way out of a dead end: the heaviest replica of the busiest zone is split further, at the cost
// of an expert whose replicas stay lighter than it was, even if the strain rises until swaps
// follow.
static bool split_heaviest_replica(const repair *state) {
    epf_board *board = state->board;
    int32_t heavy = epf_board_heaviest(board, &board->whole), heaviest = board->first_slot[heavy];
    const epf_zone *zone = &board->zones[board->rank_zone[heavy]];
    for (int32_t slot = heaviest; slot < board->first_slot[heavy + 1]; slot++)
        if (board->slot_load[slot] > board->slot_load[heaviest])
            heaviest = slot;
    int32_t expert = board->slot_expert[heaviest], best = EPF_NO_SLOT;
    side replica = replicate(state, expert);
    double most_relief = -INFINITY;
    forget_reliefs(state, zone->first_slot, zone->end_slot);
    for (int32_t slot = zone->first_slot; slot < zone->end_slot; slot++) {
        int32_t tenant = board->slot_expert[slot];
        if (board->load[tenant] >= board->slot_load[heaviest] * (board->replicas[tenant] - 1) ||
            epf_board_holds(board, board->slot_rank[slot], expert) ||
            board->moved + cost_of(board, slot, expert) > state->max_moved)
            continue;
        double relief = relief_of_handover(state, vacate(state, slot), replica);
        if (relief > most_relief) {
            best = slot;
            most_relief = relief;
        }
    }
    if (best != EPF_NO_SLOT)
        epf_board_set(board, best, expert);
    return best != EPF_NO_SLOT;
}

// Gives `slot` to the expert that relieves most, among those that its rank has fewest of.
static void refill(const repair *state, int32_t slot) {
    epf_board *board = state->board;
    int32_t rank = board->slot_rank[slot], best = EPF_NO_EXPERT, fewest = INT32_MAX;
    const epf_zone *zone = &board->zones[board->rank_zone[rank]];
    forget_reliefs(state, slot, slot + 1);
    side vacated = vacate(state, slot);
    double most_relief = 0;
    for (int32_t at = 0; at < zone->expert_count; at++) {
        int32_t expert = zone->experts[at], held = epf_board_holding(board, rank, expert)->now;
        if (held > fewest)
            continue;
        double relief = relief_of_handover(state, vacated, replicate(state, expert));
        if (held < fewest || relief > most_relief) {
            best = expert;
            fewest = held;
            most_relief = relief;
        }
    }
    if (fewest == 0 || board->slot_expert[slot] == EPF_NO_EXPERT)
        epf_board_set(board, slot, best);
}

static bool is_duplicate(const epf_board *board, int32_t slot) {
    return epf_board_holding(board, board->slot_rank[slot], board->slot_expert[slot])->now > 1;
}

void epf_repair_improve(epf_board *board, int32_t max_moved, double bound) {
    repair state = {.board = board, .level = bound, .work = WORK};
    for (int32_t slot = 0; slot < board->slots && board->moved < max_moved; slot++)
        if (is_duplicate(board, slot))
            refill(&state, slot);

    int32_t *best = board->scratch.placement;
    double goal = bound * (1 + TOLERANCE), best_peak = epf_board_peak(board, &board->whole);
    state.max_moved = epf_max(max_moved, board->moved);
    epf_board_save(board, &board->whole, best);
    for (int32_t round = 0; round < 2 * board->slots && best_peak > goal && state.work > -WORK;
         round++) {
        if (!relieve_heaviest(&state)) {
            if (board->moved >= state.max_moved || !split_heaviest_replica(&state))
                break;
            state.swaps_only = true;
        }
        double peak = epf_board_peak(board, &board->whole);
        if (peak < best_peak - MIN_GAIN) {
            best_peak = peak;
            epf_board_save(board, &board->whole, best);
        }
    }
    epf_board_restore(board, &board->whole, best);
}

// An empty slot if there is one, since it must be written anyway; then a duplicate; then a spare.
static void restore_expert(const repair *state, int32_t expert) {
    epf_board *board = state->board;
    const epf_zone *zone = &board->zones[board->expert_zone[expert]];
    side replica = replicate(state, expert);
    int32_t best = EPF_NO_SLOT, best_kind = 0;
    double most_relief = 0;
    forget_reliefs(state, zone->first_slot, zone->end_slot);
    for (int32_t slot = zone->first_slot; slot < zone->end_slot; slot++) {
        int32_t tenant = board->slot_expert[slot];
        if (tenant != EPF_NO_EXPERT && board->replicas[tenant] == 1)
            continue;
        int32_t kind = tenant == EPF_NO_EXPERT ? 3 : is_duplicate(board, slot) ? 2 : 1;
        if (kind < best_kind)
            continue;
        double relief = relief_of_handover(state, vacate(state, slot), replica);
        if (kind > best_kind || relief > most_relief) {
            best = slot;
            best_kind = kind;
            most_relief = relief;
        }
    }
    epf_board_set(board, best, expert);
}

void epf_repair_begin(epf_board *board) {
    int32_t *kept = board->scratch.placement;
    for (int32_t slot = 0; slot < board->slots; slot++) {
        int32_t expert = board->previous[slot];
        bool at_home = expert != EPF_NO_EXPERT &&
                       board->expert_zone[expert] == board->rank_zone[board->slot_rank[slot]];
        kept[slot] = at_home ? expert : EPF_NO_EXPERT;
    }
    epf_board_load(board, kept);

    // At level 0 every rank strains, so the lightest ones attract the heaviest experts.
    repair state = {.board = board, .level = 0};
    epf_heap missing = {board->scratch.by_expert, 0};
    for (int32_t expert = 0; expert < board->experts; expert++)
        if (board->replicas[expert] == 0)
            epf_heap_push(&missing, -board->load[expert], expert);
    while (missing.count > 0)
        restore_expert(&state, epf_heap_pop(&missing).id);
    for (int32_t slot = 0; slot < board->slots; slot++)
        if (board->slot_expert[slot] == EPF_NO_EXPERT)
            refill(&state, slot);
}
