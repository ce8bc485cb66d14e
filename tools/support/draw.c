#include "support/draw.h"

#include "support/random.h"

#define MOST_REDRAWS 64
#define GUIDE_BITS 10

// `guide` has the first expert that each range of the random bits can give, to shorten the search.
static int draw_expert(const double *sums, int experts, const int *guide, uint64_t *seed) {
    uint64_t bits = random_bits(seed);
    double target = (double)(bits >> 11) * 0x1p-53 * sums[experts - 1];
    int expert = guide[bits >> (64 - GUIDE_BITS)];
    while (expert < experts - 1 && sums[expert] <= target)
        expert++;
    return expert;
}

void draw_tokens(const double *sums, int experts, int64_t tokens, int topk, uint64_t *seed,
                 int32_t *ids) {
    bool taken[EPF_MAX_EXPERTS] = {false};
    int guide[1 << GUIDE_BITS];
    for (int range = 0, expert = 0; range < 1 << GUIDE_BITS; range++) {
        double least = (double)range / (1 << GUIDE_BITS) * sums[experts - 1];
        while (expert < experts - 1 && sums[expert] <= least)
            expert++;
        guide[range] = expert;
    }
    for (int64_t token = 0; token < tokens; token++, ids += topk) {
        for (int k = 0; k < topk; k++) {
            // Where a few experts hold nearly all the load, redrawing might never end, so after a
            // while the next free expert is taken.
            int expert = draw_expert(sums, experts, guide, seed);
            for (int draws = 0; taken[expert]; draws++)
                expert = draws < MOST_REDRAWS ? draw_expert(sums, experts, guide, seed)
                                              : (expert + 1) % experts;
            taken[expert] = true;
            ids[k] = expert;
        }
        for (int k = 0; k < topk; k++)
            taken[ids[k]] = false;
    }
}
