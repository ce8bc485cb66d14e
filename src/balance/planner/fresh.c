// Each domain is planned alone: count replicas, pack them greedily, swap them until the heaviest
// rank finds no relief, and if that leaves a gap to the bound, search among other replica counts.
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
static double count_replicas(epf_placement *plan, const epf_domain *domain) {
    int32_t *counts = plan->scratch.counts;
    epf_heap heap = {plan->scratch.by_expert, 0};
    for (int32_t at = 0; at < domain->expert_count; at++) {
        counts[domain->experts[at]] = 1;
        epf_heap_push(&heap, -plan->load[domain->experts[at]], domain->experts[at]);
    }
    for (int32_t spare = epf_domain_slots(domain) - domain->expert_count;
         spare > 0 && heap.count > 0;) {
        int32_t expert = epf_heap_pop(&heap).id;
        if (counts[expert] == epf_domain_ranks(domain))
            continue;
        counts[expert]++;
        spare--;
        // Experts without load get theirs round robin.
        double load = plan->load[expert];
        epf_heap_push(&heap, load > 0 ? -load / counts[expert] : counts[expert], expert);
    }
    return heap.count > 0 ? fmax(-heap.items[0].key, 0) : 0;
}

// The heaviest replica shares its rank with, at best, the lightest experts at their most divided.
double epf_fresh_bound(epf_placement *plan, const epf_domain *domain) {
    double mean = epf_placement_mean(plan, domain), bound = count_replicas(plan, domain);
    int32_t ranks = epf_domain_ranks(domain), neighbors = epf_domain_slots(domain) / ranks - 1;
    int32_t most_replicas = epf_min(epf_domain_slots(domain) - domain->expert_count + 1, ranks);
    double average_load = mean * ranks / domain->expert_count;
    if (neighbors >= domain->expert_count ||
        bound + neighbors * average_load / most_replicas <= mean)
        return mean;
    epf_heap lightest = {plan->scratch.by_expert, 0};
    for (int32_t at = 0; at < domain->expert_count; at++)
        epf_heap_push(&lightest, plan->load[domain->experts[at]], domain->experts[at]);
    for (; neighbors > 0; neighbors--)
        bound += epf_heap_pop(&lightest).key / most_replicas;
    return fmax(bound, mean);
}

// Every rank with room already has `expert`. A full rank without it takes it, and hands `open`
// the lightest expert that `open` lacks: one exists, because rank sizes differ by one at most.
static void place_by_exchange(epf_placement *plan, const epf_domain *domain, int32_t expert,
                              int32_t open) {
    int32_t best = EPF_NO_SLOT;
    for (int32_t slot = domain->first_slot; slot < domain->end_slot; slot++)
        if (!epf_placement_holds(plan, plan->slot_rank[slot], expert) &&
            !epf_placement_holds(plan, open, plan->slot_expert[slot]) &&
            (best == EPF_NO_SLOT || plan->slot_load[slot] < plan->slot_load[best]))
            best = slot;
    epf_placement_set(plan, plan->scratch.filled[open]++, plan->slot_expert[best]);
    epf_placement_set(plan, best, expert);
}

static void place_replicas(epf_placement *plan, const epf_domain *domain, epf_heap *open,
                           int32_t expert) {
    int32_t *filled = plan->scratch.filled;
    epf_heap_item *taken = plan->scratch.by_rank[1];
    int32_t wanted = plan->scratch.counts[expert], taken_count = epf_min(wanted, open->count);
    for (int32_t at = 0; at < taken_count; at++) {
        taken[at] = epf_heap_pop(open);
        epf_placement_set(plan, filled[taken[at].id]++, expert);
    }
    for (int32_t at = 0; at < taken_count; at++) {
        int32_t rank = taken[at].id;
        while (plan->replicas[expert] < wanted && filled[rank] < plan->first_slot[rank + 1])
            place_by_exchange(plan, domain, expert, rank);
        if (filled[rank] < plan->first_slot[rank + 1])
            epf_heap_push(open, plan->rank_load[rank], rank);
    }
}

// The heaviest replicas go first, each to the lightest rank with room.
static void pack(epf_placement *plan, const epf_domain *domain) {
    epf_heap experts = {plan->scratch.by_expert, 0}, open = {plan->scratch.by_rank[0], 0};
    for (int32_t at = 0; at < domain->expert_count; at++) {
        int32_t expert = domain->experts[at];
        epf_heap_push(&experts, -plan->load[expert] / plan->scratch.counts[expert], expert);
    }
    // Among empty ranks, those with fewer slots take the heavier replicas.
    for (int32_t rank = domain->first_rank; rank < domain->end_rank; rank++) {
        plan->scratch.filled[rank] = plan->first_slot[rank];
        epf_heap_push(&open, epf_placement_rank_slots(plan, rank) - plan->slots, rank);
    }
    while (experts.count > 0)
        place_replicas(plan, domain, &open, epf_heap_pop(&experts).id);
}

// Each rank has room for every expert. All take them in the same order, lightest first, so the
// ranks with one slot more carry the least extra.
static void repeat_on_every_rank(epf_placement *plan, const epf_domain *domain) {
    epf_heap experts = {plan->scratch.by_expert, 0};
    for (int32_t at = 0; at < domain->expert_count; at++)
        epf_heap_push(&experts, plan->load[domain->experts[at]], domain->experts[at]);
    for (int32_t at = 0; at < domain->expert_count; at++) {
        int32_t expert = epf_heap_pop(&experts).id;
        for (int32_t rank = domain->first_rank; rank < domain->end_rank; rank++)
            for (int32_t slot = plan->first_slot[rank] + at; slot < plan->first_slot[rank + 1];
                 slot += domain->expert_count)
                epf_placement_set(plan, slot, expert);
    }
}

typedef struct swap {
    int32_t slot, other;
    double peak; // the heavier of the two ranks afterwards
} swap;

// Returns the work done.
static int64_t find_swap(const epf_placement *plan, int32_t heavy, int32_t light, swap *best) {
    double middle = (plan->rank_load[heavy] + plan->rank_load[light]) / 2;
    if (middle >= best->peak)
        return 1;
    double ideal_shift = plan->rank_load[heavy] - middle, best_miss = best->peak - middle;
    int32_t first = plan->first_slot[light], end = plan->first_slot[light + 1];
    for (int32_t slot = plan->first_slot[heavy]; slot < plan->first_slot[heavy + 1]; slot++) {
        double ideal_load = plan->slot_load[slot] - ideal_shift;
        for (int32_t other = first; other < end; other++) {
            double miss = fabs(plan->slot_load[other] - ideal_load);
            if (miss < best_miss && epf_placement_can_swap(plan, slot, other)) {
                best_miss = miss;
                *best = (swap){slot, other, middle + miss};
            }
        }
    }
    return (int64_t)epf_placement_rank_slots(plan, heavy) * (end - first);
}

static int32_t lightest_rank(const epf_placement *plan, const epf_domain *domain) {
    int32_t lightest = domain->first_rank;
    double least = plan->rank_load[lightest];
    for (int32_t rank = domain->first_rank + 1; rank < domain->end_rank; rank++) {
        if (plan->rank_load[rank] < least) {
            least = plan->rank_load[rank];
            lightest = rank;
        }
    }
    return lightest;
}

// Relieves the heaviest rank by a swap, again and again. Returns the work done.
static int64_t swap_greedily(epf_placement *plan, const epf_domain *domain, double goal) {
    int64_t work = 0;
    for (int32_t round = 0; round < 4 * epf_domain_slots(domain); round++) {
        int32_t heavy = epf_placement_heaviest(plan, domain);
        if (plan->rank_load[heavy] <= goal)
            break;
        swap best = {EPF_NO_SLOT, EPF_NO_SLOT, plan->rank_load[heavy] - MIN_GAIN};
        int32_t light = lightest_rank(plan, domain);
        double enough = plan->rank_load[heavy] -
                        (plan->rank_load[heavy] - plan->rank_load[light]) * ENOUGH_OF_GAP;
        work += epf_domain_ranks(domain) + find_swap(plan, heavy, light, &best);
        for (int32_t rank = domain->first_rank; rank < domain->end_rank && best.peak > enough;
             rank++)
            work += find_swap(plan, heavy, rank, &best);
        if (best.slot == EPF_NO_SLOT)
            break;
        epf_placement_swap(plan, best.slot, best.other);
    }
    return work;
}

// From a fixed seed, so that plans repeat.
static int32_t random_below(uint64_t *state, int32_t count) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (int32_t)((*state >> 32) * (uint64_t)count >> 32);
}

// Hands a random spare replica's slot to another expert: half of the time, to one on the heaviest
// rank. Where there is no spare slot, one of that rank's replicas changes places instead.
static void perturb(epf_placement *plan, const epf_domain *domain, uint64_t *random) {
    int32_t heavy = epf_placement_heaviest(plan, domain), slots = epf_domain_slots(domain);
    int32_t source =
        plan->first_slot[heavy] + random_below(random, epf_placement_rank_slots(plan, heavy));
    int32_t slot = domain->first_slot + random_below(random, slots);
    if (slots == domain->expert_count) {
        if (epf_placement_can_swap(plan, source, slot))
            epf_placement_swap(plan, source, slot);
        return;
    }
    while (plan->replicas[plan->slot_expert[slot]] == 1)
        slot = domain->first_slot + random_below(random, slots);
    if (random_below(random, 2))
        source = domain->first_slot + random_below(random, slots);
    if (!epf_placement_holds(plan, plan->slot_rank[slot], plan->slot_expert[source]))
        epf_placement_set(plan, slot, plan->slot_expert[source]);
}

// The counts that make the heaviest replica lightest need not pack best, least of all with few
// slots a rank. Better ones may lie several changes away, so a trial makes up to three.
static void search(epf_placement *plan, const epf_domain *domain, double bound) {
    int32_t *best = plan->scratch.slot_map;
    double best_peak = epf_placement_peak(plan, domain);
    uint64_t random = 1;
    epf_placement_save(plan, domain, best);
    int64_t work = SEARCH_WORK / plan->domain_count;
    while (work > 0 && best_peak > bound * (1 + SEARCH_TOLERANCE)) {
        for (int32_t changes = 1 + random_below(&random, 3); changes > 0; changes--)
            perturb(plan, domain, &random);
        work -=
            epf_domain_slots(domain) + swap_greedily(plan, domain, bound * (1 + SWAP_TOLERANCE));
        double peak = epf_placement_peak(plan, domain);
        if (peak <= best_peak) {
            best_peak = peak;
            epf_placement_save(plan, domain, best);
        } else {
            epf_placement_restore(plan, domain, best);
        }
    }
}

void epf_fresh_plan(epf_placement *plan) {
    epf_placement_assign(plan, NULL);
    for (const epf_domain *domain = plan->domains; domain < plan->domains + plan->domain_count;
         domain++) {
        if (epf_domain_slots(domain) >= domain->expert_count * epf_domain_ranks(domain)) {
            repeat_on_every_rank(plan, domain);
            continue;
        }
        double bound = epf_fresh_bound(plan, domain); // leaves the counts that pack takes
        pack(plan, domain);
        swap_greedily(plan, domain, bound * (1 + SWAP_TOLERANCE));
        search(plan, domain, bound);
    }
}

// How many of the replicas on `rank` were on `place` in the previous plan.
static int32_t overlap(const epf_placement *plan, int32_t rank, int32_t place) {
    int32_t kept = 0;
    for (int32_t slot = plan->first_slot[rank]; slot < plan->first_slot[rank + 1]; slot++)
        kept += epf_placement_count(plan, place, plan->slot_expert[slot])->before > 0;
    return kept;
}

void epf_fresh_align(epf_placement *plan) {
    int32_t *kept = plan->scratch.filled;
    for (int32_t rank = 0; rank < plan->ranks; rank++)
        kept[rank] = overlap(plan, rank, rank);
    for (int32_t rank = 0; rank < plan->ranks; rank++) {
        const epf_domain *domain = &plan->domains[plan->rank_domain[rank]];
        int32_t slots = epf_placement_rank_slots(plan, rank);
        for (int32_t other = domain->first_rank; other < domain->end_rank; other++) {
            if (epf_placement_rank_slots(plan, other) != slots ||
                overlap(plan, rank, other) + overlap(plan, other, rank) <= kept[rank] + kept[other])
                continue;
            for (int32_t at = 0; at < slots; at++)
                epf_placement_swap(plan, plan->first_slot[rank] + at, plan->first_slot[other] + at);
            kept[rank] = overlap(plan, rank, rank);
            kept[other] = overlap(plan, other, other);
        }
    }
}
