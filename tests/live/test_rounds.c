// Rounds from random placements to random targets, held to their promises.
#include "balance/migrate/rounds.h"
#include "check.h"
#include "support/random.h"

#include <string.h>

#define MOST_RANKS 9
#define MOST_SLOTS 128

static void random_target(const epf_slot_layout *layout, uint64_t *seed, int32_t *target) {
    int places[MOST_SLOTS], count = 0;
    for (int rank = 0; rank < layout->ranks; rank++) {
        for (int at = epf_first_serving(layout, rank); at < epf_first_serving(layout, rank + 1);
             at++) {
            target[at] = (int32_t)random_between(seed, EPF_NO_EXPERT, layout->experts - 1);
            if (!layout->dead[rank])
                places[count++] = at;
        }
    }
    CHECK(count >= layout->experts);
    for (int expert = 0; expert < layout->experts; expert++) {
        int chosen = (int)random_between(seed, 0, --count);
        target[places[chosen]] = expert;
        places[chosen] = places[count];
    }
}

static int count_of(const int32_t *slots, int first, int end, int expert) {
    int count = 0;
    for (int slot = first; slot < end; slot++)
        count += slots[slot] == expert;
    return count;
}

static int held_by(const epf_slot_layout *layout, const int32_t *placement, int rank, int expert) {
    return count_of(placement, epf_first_slot(layout, rank), epf_first_slot(layout, rank + 1),
                    expert);
}

static int wanted_by(const epf_slot_layout *layout, const int32_t *target, int rank, int expert) {
    return layout->dead[rank] ? 0
                              : count_of(target, epf_first_serving(layout, rank),
                                         epf_first_serving(layout, rank + 1), expert);
}

static bool is_live(const epf_slot_layout *layout, const int32_t *placement, int expert) {
    for (int rank = 0; rank < layout->ranks; rank++)
        if (!layout->dead[rank] && held_by(layout, placement, rank, expert))
            return true;
    return false;
}

static void check_round(const epf_slot_layout *layout, const int32_t *placement,
                        const int32_t *next, const epf_move *moves, int count) {
    int32_t contents[MOST_SLOTS];
    memcpy(contents, placement, sizeof contents);
    for (const epf_move *move = moves; move < moves + count; move++) {
        int to = epf_first_slot(layout, move->to_rank) + move->to_slot;
        CHECK(move->layer == 7 && !layout->dead[move->to_rank]);
        CHECK(to < epf_first_slot(layout, move->to_rank + 1) && contents[to] == EPF_NO_EXPERT);
        CHECK((move->from_rank >= 0) == is_live(layout, placement, move->expert));
        if (move->from_rank >= 0)
            CHECK(!layout->dead[move->from_rank] &&
                  placement[epf_first_slot(layout, move->from_rank) + move->from_slot] ==
                      move->expert);
        contents[to] = move->expert;
    }
    for (int slot = 0; slot < layout->slots; slot++)
        CHECK(next[slot] == EPF_NO_EXPERT || next[slot] == contents[slot]);
    for (int expert = 0; expert < layout->experts; expert++) {
        CHECK(count_of(next, 0, layout->slots, expert) > 0);
        CHECK(is_live(layout, next, expert) || !is_live(layout, placement, expert));
    }
}

// Stops early after `most_rounds`, as a dropped sweep does.
static void migrate(const epf_slot_layout *layout, int32_t *placement, const int32_t *target,
                    int most_rounds) {
    int arrivals = 0;
    for (int rank = 0; rank < layout->ranks; rank++)
        for (int expert = 0; expert < layout->experts; expert++)
            arrivals += (int)epf_max(0, wanted_by(layout, target, rank, expert) -
                                            held_by(layout, placement, rank, expert));
    for (int round = 0; round < most_rounds; round++) {
        int32_t next[MOST_SLOTS] = {0};
        epf_move moves[MOST_SLOTS];
        int count = epf_next_round(layout, 7, placement, target, next, moves);
        check_round(layout, placement, next, moves, count);
        arrivals -= count;
        if (memcmp(next, placement, (size_t)layout->slots * sizeof *next) == 0)
            break;
        memcpy(placement, next, sizeof next);
    }
    if (most_rounds < MOST_SLOTS)
        return;
    CHECK_THAT(arrivals == 0, "the moves differ by %d from the fewest", -arrivals);
    for (int rank = 0; rank < layout->ranks; rank++)
        for (int expert = 0; expert < layout->experts; expert++)
            CHECK(held_by(layout, placement, rank, expert) ==
                  wanted_by(layout, target, rank, expert));
}

static void every_target_is_reached_safely_by_the_fewest_moves(void) {
    for (uint64_t trial = 0; trial < 3000; trial++) {
        uint64_t seed = trial;
        bool dead[MOST_RANKS] = {0};
        epf_slot_layout layout = {.ranks = (int32_t)random_between(&seed, 1, MOST_RANKS),
                                  .nodes = 1,
                                  .experts = (int32_t)random_between(&seed, 1, 40),
                                  .staging = (int32_t)random_between(&seed, 1, 3),
                                  .dead = dead};
        layout.serving = layout.experts + (int32_t)(trial % 3 ? random_between(&seed, 0, 30) : 0);
        layout.slots = layout.serving + layout.ranks * layout.staging;
        int32_t target[MOST_SLOTS], placement[MOST_SLOTS] = {0};
        random_target(&layout, &seed, target);
        epf_add_staging_slots(&layout, target, placement);
        for (int sweep = 0; sweep < 4; sweep++) {
            int victim = (int)random_between(&seed, 0, layout.ranks - 1);
            int lost = epf_first_serving(&layout, victim + 1) - epf_first_serving(&layout, victim);
            dead[victim] = dead[victim] || (sweep == 2 && layout.serving - lost >= layout.experts);
            random_target(&layout, &seed, target);
            migrate(&layout, placement, target, sweep == 1 ? 2 : 2 * MOST_SLOTS);
        }
    }
}

static void a_replica_on_the_same_node_is_the_source(void) {
    bool dead[4] = {0};
    epf_slot_layout layout = {3, 4, 2, 4, 1, 8, dead};
    int32_t placement[] = {0, -1, 1, -1, 0, -1, 2, -1}, target[] = {2, 1, 0, 0}, next[8];
    epf_move moves[8];
    CHECK(epf_next_round(&layout, 0, placement, target, next, moves) == 2);
    CHECK(moves[1].to_rank == 3 && moves[1].expert == 0 && moves[1].from_rank == 2);
}

static void squeezing_tells_whether_a_placement_fits(void) {
    bool dead[2] = {0};
    epf_slot_layout layout = {3, 2, 1, 3, 1, 5, dead};
    int32_t target[3];
    CHECK(epf_remove_staging_slots(&layout, (int32_t[]){-1, 2, 0, -1, 1}, target));
    CHECK(memcmp(target, (int32_t[]){2, 0, 1}, sizeof target) == 0);
    CHECK(!epf_remove_staging_slots(&layout, (int32_t[]){1, 2, 0, -1, 1}, target));
    CHECK(!epf_remove_staging_slots(&layout, (int32_t[]){-1, -1, 0, 2, 1}, target));
    dead[1] = true;
    CHECK(!epf_remove_staging_slots(&layout, (int32_t[]){-1, 2, 0, -1, 1}, target));
    CHECK(target[2] == EPF_NO_EXPERT);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(every_target_is_reached_safely_by_the_fewest_moves),
        CASE(a_replica_on_the_same_node_is_the_source),
        CASE(squeezing_tells_whether_a_placement_fits),
    };
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
