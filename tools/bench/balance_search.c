// An estimate of the best fixed choice of replicas, to compare the solver's with. It anneals the
// choice on the very steps that it is measured on, which favours it.
#include "bench/balance.h"

#include "support/random.h"

#include <math.h>
#include <stdlib.h>

#define TRIALS 4000
#define FIRST_TEMPERATURE 0.02 // in active experts on the busiest rank

typedef struct search {
    const balance_layer *layer;
    int16_t *active;  // [R, steps]: the counts of active experts
    int16_t *busiest; // [steps]
} search;

static void add_expert(const search *state, int expert, int replica, int sign) {
    const balance_layer *layer = state->layer;
    int16_t *active = state->active + (int64_t)layer->table.rank[replica] * layer->steps;
    for (int64_t step = 0; step < layer->steps; step++)
        active[step] += layer->rows[step * layer->experts + expert] ? sign : 0;
}

static double mean_busiest(const search *state) {
    int64_t steps = state->layer->steps, sum = 0;
    int16_t *busiest = state->busiest;
    for (int64_t rank = 0; rank < state->layer->ranks; rank++) {
        const int16_t *active = state->active + rank * steps;
        for (int64_t step = 0; step < steps; step++)
            busiest[step] =
                rank == 0 || active[step] > busiest[step] ? active[step] : busiest[step];
    }
    for (int64_t step = 0; step < steps; step++)
        sum += busiest[step];
    return (double)sum / (double)steps;
}

double search_fixed_choice(const balance_layer *layer, const int32_t *fixed) {
    const epf_replica_table *table = &layer->table;
    search state = {layer, reference_alloc((int64_t)layer->ranks * layer->steps, sizeof(int16_t)),
                    reference_alloc(layer->steps, sizeof(int16_t))};
    int chosen[EPF_MAX_EXPERTS], replicated[EPF_MAX_EXPERTS], count = 0;
    for (int expert = 0; expert < layer->experts; expert++) {
        chosen[expert] = table->first[expert];
        for (int replica = table->first[expert]; replica < table->first[expert + 1]; replica++)
            if (fixed[table->slot[replica]])
                chosen[expert] = replica;
        add_expert(&state, expert, chosen[expert], 1);
        if (table->first[expert + 1] - table->first[expert] > 1)
            replicated[count++] = expert;
    }
    double current = mean_busiest(&state), best = current;
    uint64_t seed = 3;
    for (int trial = 0; count && trial < TRIALS; trial++) {
        int expert = replicated[random_between(&seed, 0, count - 1)];
        int to = (int)random_between(&seed, table->first[expert], table->first[expert + 1] - 2);
        to += to >= chosen[expert];
        add_expert(&state, expert, chosen[expert], -1);
        add_expert(&state, expert, to, 1);
        double tried = mean_busiest(&state);
        double temperature = FIRST_TEMPERATURE * (TRIALS - trial) / TRIALS;
        if (tried <= current - temperature * log(1.0 - random_float(&seed, 0, 1))) {
            chosen[expert] = to;
            current = tried;
            best = fmin(best, tried);
        } else {
            add_expert(&state, expert, to, -1);
            add_expert(&state, expert, chosen[expert], 1);
        }
    }
    free(state.active);
    free(state.busiest);
    return best;
}
