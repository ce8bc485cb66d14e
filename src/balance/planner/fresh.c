// Each zone is planned alone: count replicas, pack them greedily, swap them until the heaviest rank
// finds no relief, and if that leaves a gap to the bound, search among other replica counts.
#include "balance/planner/fresh.h"

#include <math.h>

// Swapping stops this close to the bound, and the search of replica counts this close.
#define SWAP_TOLERANCE 5e-4
#define SEARCH_TOLERANCE 4e-3
#define MIN_GAIN 1e-5
// A swap that closes this part of the gap to the lightest rank is taken without looking further.
#define ENOUGH_OF_GAP 0.25
// The search's allowance for a layer, in ranks and pairs of slots looked at.
#define SEARCH_WORK 60000

// Gives each spare slot to the expert whose replicas are heaviest, up to one replica a rank.
// Returns the heaviest replica's load, which no other counts make lighter.
static double count_replicas(epf_board *board, const epf_zone *zone) {
    int32_t *counts = board->scratch.counts;
    epf_heap heap = {board->scratch.by_expert, 0};
    for (int32_t at = 0; at < zone->expert_count; at++) {
        counts[zone->experts[at]] = 1;
        epf_heap_push(&heap, -board->load[zone->experts[at]], zone->experts[at]);
    }
    for (int32_t spare = epf_zone_slots(zone) - zone->expert_count; spare > 0 && heap.count > 0;) {
        int32_t expert = epf_heap_pop(&heap).id;
        if (counts[expert] == epf_zone_ranks(zone))
            continue;
        counts[expert]++;
        spare--;
        // Experts without load take turns.
        double load = board->load[expert];
        epf_heap_push(&heap, load > 0 ? -load / counts[expert] : counts[expert], expert);
    }
    return heap.count > 0 ? fmax(-heap.items[0].key, 0) : 0;
}

// The heaviest replica shares its rank with, at best, the lightest experts at their most divided.
double epf_fresh_bound(epf_board *board, const epf_zone *zone) {
    double mean = epf_board_mean(board, zone), bound = count_replicas(board, zone);
    int32_t ranks = epf_zone_ranks(zone), company = epf_zone_slots(zone) / ranks - 1;
    int32_t most_replicas = epf_min(epf_zone_slots(zone) - zone->expert_count + 1, ranks);
    double average_load = mean * ranks / zone->expert_count;
    if (company >= zone->expert_count || bound + company * average_load / most_replicas <= mean)
        return mean;
    epf_heap lightest = {board->scratch.by_expert, 0};
    for (int32_t at = 0; at < zone->expert_count; at++)
        epf_heap_push(&lightest, board->load[zone->experts[at]], zone->experts[at]);
    for (; company > 0; company--)
        bound += epf_heap_pop(&lightest).key / most_replicas;
    return fmax(bound, mean);
}

// Every rank with room already has `expert`. A full rank without it takes it, and hands `open`
// the lightest expert that `open` lacks: one exists, because rank sizes differ by one at most.
static void place_by_exchange(epf_board *board, const epf_zone *zone, int32_t expert,
                              int32_t open) {
    int32_t best = EPF_NO_SLOT;
    for (int32_t slot = zone->first_slot; slot < zone->end_slot; slot++)
        if (!epf_board_holds(board, board->slot_rank[slot], expert) &&
            !epf_board_holds(board, open, board->slot_expert[slot]) &&
            (best == EPF_NO_SLOT || board->slot_load[slot] < board->slot_load[best]))
            best = slot;
    epf_board_set(board, board->scratch.filled[open]++, board->slot_expert[best]);
    epf_board_set(board, best, expert);
}

static void place_replicas(epf_board *board, const epf_zone *zone, epf_heap *open, int32_t expert) {
    int32_t *filled = board->scratch.filled;
    epf_keyed *taken = board->scratch.by_rank[1];
    int32_t wanted = board->scratch.counts[expert], taken_count = epf_min(wanted, open->count);
    for (int32_t at = 0; at < taken_count; at++) {
        taken[at] = epf_heap_pop(open);
        epf_board_set(board, filled[taken[at].id]++, expert);
    }
    for (int32_t at = 0; at < taken_count; at++) {
        int32_t rank = taken[at].id;
        while (board->replicas[expert] < wanted && filled[rank] < board->first_slot[rank + 1])
            place_by_exchange(board, zone, expert, rank);
        if (filled[rank] < board->first_slot[rank + 1])
            epf_heap_push(open, board->rank_load[rank], rank);
    }
}

// The heaviest replicas go first, each to the lightest rank with room.
static void pack(epf_board *board, const epf_zone *zone) {
    epf_heap experts = {board->scratch.by_expert, 0}, open = {board->scratch.by_rank[0], 0};
    for (int32_t at = 0; at < zone->expert_count; at++) {
        int32_t expert = zone->experts[at];
        epf_heap_push(&experts, -board->load[expert] / board->scratch.counts[expert], expert);
    }
    // Among empty ranks, those with fewer slots take the heavier replicas.
    for (int32_t rank = zone->first_rank; rank < zone->end_rank; rank++) {
        board->scratch.filled[rank] = board->first_slot[rank];
        epf_heap_push(&open, epf_board_rank_slots(board, rank) - board->slots, rank);
    }
    while (experts.count > 0)
        place_replicas(board, zone, &open, epf_heap_pop(&experts).id);
}

// Each rank has room for every expert. All take them in the same order, lightest first, so the
// ranks with one slot more carry the least extra.
static void repeat_on_every_rank(epf_board *board, const epf_zone *zone) {
    epf_heap experts = {board->scratch.by_expert, 0};
    for (int32_t at = 0; at < zone->expert_count; at++)
        epf_heap_push(&experts, board->load[zone->experts[at]], zone->experts[at]);
    for (int32_t at = 0; at < zone->expert_count; at++) {
        int32_t expert = epf_heap_pop(&experts).id;
        for (int32_t rank = zone->first_rank; rank < zone->end_rank; rank++)
            for (int32_t slot = board->first_slot[rank] + at; slot < board->first_slot[rank + 1];
                 slot += zone->expert_count)
                epf_board_set(board, slot, expert);
    }
}

typedef struct swap {
    int32_t slot, other;
    double peak; // the heavier of the two ranks afterwards
} swap;

// Returns the work done.
static int64_t find_swap(const epf_board *board, int32_t heavy, int32_t light, swap *best) {
    double middle = (board->rank_load[heavy] + board->rank_load[light]) / 2;
    if (middle >= best->peak)
        return 1;
    double ideal_shift = board->rank_load[heavy] - middle, best_miss = best->peak - middle;
    int32_t first = board->first_slot[light], end = board->first_slot[light + 1];
    for (int32_t slot = board->first_slot[heavy]; slot < board->first_slot[heavy + 1]; slot++) {
        double ideal_load = board->slot_load[slot] - ideal_shift;
        for (int32_t other = first; other < end; other++) {
            double miss = fabs(board->slot_load[other] - ideal_load);
            if (miss < best_miss && epf_board_can_swap(board, slot, other)) {
                best_miss = miss;
                *best = (swap){slot, other, middle + miss};
            }
        }
    }
    return (int64_t)epf_board_rank_slots(board, heavy) * (end - first);
}

static int32_t lightest_rank(const epf_board *board, const epf_zone *zone) {
    int32_t lightest = zone->first_rank;
    double least = board->rank_load[lightest];
    for (int32_t rank = zone->first_rank + 1; rank < zone->end_rank; rank++) {
        if (board->rank_load[rank] < least) {
            least = board->rank_load[rank];
            lightest = rank;
        }
    }
    return lightest;
}

// Relieves the heaviest rank by a swap, again and again. Returns the work done.
static int64_t descend(epf_board *board, const epf_zone *zone, double goal) {
    int64_t work = 0;
    for (int32_t round = 0; round < 4 * epf_zone_slots(zone); round++) {
        int32_t heavy = epf_board_heaviest(board, zone);
        if (board->rank_load[heavy] <= goal)
            break;
        swap best = {EPF_NO_SLOT, EPF_NO_SLOT, board->rank_load[heavy] - MIN_GAIN};
        int32_t light = lightest_rank(board, zone);
        double enough = board->rank_load[heavy] -
                        (board->rank_load[heavy] - board->rank_load[light]) * ENOUGH_OF_GAP;
        work += epf_zone_ranks(zone) + find_swap(board, heavy, light, &best);
        for (int32_t rank = zone->first_rank; rank < zone->end_rank && best.peak > enough; rank++)
            work += find_swap(board, heavy, rank, &best);
        if (best.slot == EPF_NO_SLOT)
            break;
        epf_board_swap(board, best.slot, best.other);
    }
    return work;
}

// From a fixed seed, so that plans repeat.
static int32_t draw(uint64_t *state, int32_t count) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (int32_t)((*state >> 32) * (uint64_t)count >> 32);
}

// Hands a random spare replica's slot to another expert: half of the time, to one on the heaviest
// rank. Where there is no spare slot, one of that rank's replicas changes places instead.
static void disturb(epf_board *board, const epf_zone *zone, uint64_t *random) {
    int32_t heavy = epf_board_heaviest(board, zone), slots = epf_zone_slots(zone);
    int32_t source = board->first_slot[heavy] + draw(random, epf_board_rank_slots(board, heavy));
    int32_t slot = zone->first_slot + draw(random, slots);
    if (slots == zone->expert_count) {
        if (epf_board_can_swap(board, source, slot))
            epf_board_swap(board, source, slot);
        return;
    }
    while (board->replicas[board->slot_expert[slot]] == 1)
        slot = zone->first_slot + draw(random, slots);
    if (draw(random, 2))
        source = zone->first_slot + draw(random, slots);
    if (!epf_board_holds(board, board->slot_rank[slot], board->slot_expert[source]))
        epf_board_set(board, slot, board->slot_expert[source]);
}

// The counts that make the heaviest replica lightest need not pack best, least of all with few
// slots a rank. Better ones may lie several changes away, so a trial makes up to three.
static void search(epf_board *board, const epf_zone *zone, double bound) {
    int32_t *best = board->scratch.placement;
    double best_peak = epf_board_peak(board, zone);
    uint64_t random = 1;
    epf_board_save(board, zone, best);
    int64_t work = SEARCH_WORK / board->zone_count;
    while (work > 0 && best_peak > bound * (1 + SEARCH_TOLERANCE)) {
        for (int32_t changes = 1 + draw(&random, 3); changes > 0; changes--)
            disturb(board, zone, &random);
        work -= epf_zone_slots(zone) + descend(board, zone, bound * (1 + SWAP_TOLERANCE));
        double peak = epf_board_peak(board, zone);
        if (peak <= best_peak) {
            best_peak = peak;
            epf_board_save(board, zone, best);
        } else {
            epf_board_restore(board, zone, best);
        }
    }
}

void epf_fresh_plan(epf_board *board) {
    epf_board_load(board, NULL);
    for (const epf_zone *zone = board->zones; zone < board->zones + board->zone_count; zone++) {
        if (epf_zone_slots(zone) >= zone->expert_count * epf_zone_ranks(zone)) {
            repeat_on_every_rank(board, zone);
            continue;
        }
        double bound = epf_fresh_bound(board, zone); // leaves the counts that pack takes
        pack(board, zone);
        descend(board, zone, bound * (1 + SWAP_TOLERANCE));
        search(board, zone, bound);
    }
}

// How many of the replicas on `rank` were on `place` in the previous plan.
static int32_t overlap(const epf_board *board, int32_t rank, int32_t place) {
    int32_t kept = 0;
    for (int32_t slot = board->first_slot[rank]; slot < board->first_slot[rank + 1]; slot++)
        kept += epf_board_holding(board, place, board->slot_expert[slot])->before > 0;
    return kept;
}

void epf_fresh_align(epf_board *board) {
    int32_t *kept = board->scratch.filled;
    for (int32_t rank = 0; rank < board->ranks; rank++)
        kept[rank] = overlap(board, rank, rank);
    for (int32_t rank = 0; rank < board->ranks; rank++) {
        const epf_zone *zone = &board->zones[board->rank_zone[rank]];
        int32_t slots = epf_board_rank_slots(board, rank);
        for (int32_t other = zone->first_rank; other < zone->end_rank; other++) {
            if (epf_board_rank_slots(board, other) != slots ||
                overlap(board, rank, other) + overlap(board, other, rank) <=
                    kept[rank] + kept[other])
                continue;
            for (int32_t at = 0; at < slots; at++)
                epf_board_swap(board, board->first_slot[rank] + at, board->first_slot[other] + at);
            kept[rank] = overlap(board, rank, rank);
            kept[other] = overlap(board, other, other);
        }
    }
}
