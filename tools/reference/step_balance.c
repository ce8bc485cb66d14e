#include "reference/step_balance.h"

#include "core/common.h"
#include "reference/exchange.h"

#include <stdlib.h>

static bool is_masked(const reference_step *step, int rank) {
    return step->masked && step->masked[rank];
}

static int first_slot(const reference_step *step, int rank) {
    return epf_run_start(step->slots, step->ranks, rank);
}

// Edge i ^ 1 is the reverse of edge i. Edges count from 2, so that 0 ends a node's list.
typedef struct edge {
    int to, next;
    int64_t capacity;
} edge;

// The source feeds the experts, each live slot joins its expert to its rank, and ranks feed the
// sink.
enum {
    SOURCE,
    SINK,
    FIRST_EXPERT
};

typedef struct network {
    int nodes, edge_count;
    edge *edges;
    int *first_edge, *reached_by, *queue; // [nodes]
} network;

static void add_edge(network *net, int from, int to, int64_t capacity) {
    net->edges[net->edge_count] = (edge){to, net->first_edge[from], capacity};
    net->first_edge[from] = net->edge_count++;
    net->edges[net->edge_count] = (edge){from, net->first_edge[to], 0};
    net->first_edge[to] = net->edge_count++;
}

// Edmonds and Karp: fills one shortest path, and gives its flow. After a 0, `reached_by` is not 0
// for exactly the nodes on the source's side of a minimum cut.
static int64_t augment(network *net) {
    for (int node = 0; node < net->nodes; node++)
        net->reached_by[node] = node == SOURCE;
    net->queue[0] = SOURCE;
    for (int head = 0, tail = 1; head < tail && !net->reached_by[SINK]; head++) {
        for (int at = net->first_edge[net->queue[head]]; at; at = net->edges[at].next) {
            int to = net->edges[at].to;
            if (net->edges[at].capacity > 0 && !net->reached_by[to]) {
                net->reached_by[to] = at;
                net->queue[tail++] = to;
            }
        }
    }
    if (!net->reached_by[SINK])
        return 0;
    int64_t flow = INT64_MAX;
    for (int node = SINK; node != SOURCE; node = net->edges[net->reached_by[node] ^ 1].to)
        flow = epf_min(flow, net->edges[net->reached_by[node]].capacity);
    for (int node = SINK; node != SOURCE; node = net->edges[net->reached_by[node] ^ 1].to) {
        net->edges[net->reached_by[node]].capacity -= flow;
        net->edges[net->reached_by[node] ^ 1].capacity += flow;
    }
    return flow;
}

// Raises every rank's capacity until all rows flow. Rows that are left over can reach only the
// ranks inside the cut, so these need at least an equal part of them more: no raise is too large.
static int64_t least_capacity(const reference_step *step, int64_t most_rows) {
    int first_rank = FIRST_EXPERT + step->experts;
    network net = {.nodes = first_rank + step->ranks, .edge_count = 2};
    net.edges = reference_alloc(2 * ((int64_t)net.nodes + step->slots), sizeof *net.edges);
    net.first_edge = reference_alloc(3 * (int64_t)net.nodes, sizeof(int));
    net.reached_by = net.first_edge + net.nodes;
    net.queue = net.reached_by + net.nodes;
    for (int rank = 0; rank < step->ranks; rank++)
        add_edge(&net, first_rank + rank, SINK, 0);
    for (int rank = 0; rank < step->ranks; rank++)
        for (int slot = first_slot(step, rank); slot < first_slot(step, rank + 1); slot++)
            if (!is_masked(step, rank) && step->slot_to_expert[slot] != EPF_NO_EXPERT)
                add_edge(&net, FIRST_EXPERT + step->slot_to_expert[slot], first_rank + rank,
                         INT64_MAX);
    int64_t left = 0, capacity = 0;
    for (int expert = 0; expert < step->experts; expert++) {
        int64_t rows = epf_min(step->rows[expert], most_rows);
        if (net.first_edge[FIRST_EXPERT + expert]) {
            add_edge(&net, SOURCE, FIRST_EXPERT + expert, rows);
            left += rows;
        }
    }
    while (left > 0) {
        int64_t flow = augment(&net), inside = 0;
        left -= flow;
        if (flow)
            continue;
        for (int rank = 0; rank < step->ranks; rank++)
            inside += net.reached_by[first_rank + rank] != 0;
        int64_t raise = epf_div_up(left, epf_max(1, inside));
        capacity += raise;
        for (int rank = 0; rank < step->ranks; rank++)
            net.edges[2 + 2 * rank].capacity += raise;
    }
    free(net.edges);
    free(net.first_edge);
    return capacity;
}

int64_t reference_best_split(const reference_step *step) {
    return least_capacity(step, INT32_MAX);
}

// A flow of whole numbers does not split an expert of one row.
int64_t reference_fewest_active(const reference_step *step) {
    return least_capacity(step, 1);
}

typedef struct expert_sum {
    int64_t rows;
    int latest_rank; // the last that holds it, plus 1; 0 without a live replica
} expert_sum;

static const char *sum_copies(const reference_step *step, const reference_answer *answer, int rank,
                              expert_sum *sums) {
    for (int at = rank * answer->spare_slots; at < (rank + 1) * answer->spare_slots; at++) {
        int slot = answer->source_slot[at], owner = 0;
        if (slot == -1 && answer->spare_rows[at] == 0)
            continue;
        if (slot < 0 || slot >= step->slots || step->slot_to_expert[slot] == EPF_NO_EXPERT)
            return "a copy's source is not a slot with an expert";
        while (slot >= first_slot(step, owner + 1))
            owner++;
        if (is_masked(step, rank) || is_masked(step, owner))
            return "a copy goes to a masked rank, or comes from one";
        if (answer->spare_rows[at] <= answer->copy_cost)
            return "a copy has no more rows than it costs";
        bool has_it = owner == rank;
        for (int earlier = rank * answer->spare_slots; earlier < at; earlier++)
            has_it = has_it || answer->source_slot[earlier] == slot;
        if (has_it)
            return "a rank gets a copy of a slot that it has";
        expert_sum *sum = &sums[step->slot_to_expert[slot]];
        *sum = (expert_sum){sum->rows + answer->spare_rows[at], rank + 1};
    }
    return NULL;
}

static const char *sum_rank(const reference_step *step, const reference_answer *answer, int rank,
                            expert_sum *sums) {
    for (int slot = first_slot(step, rank); slot < first_slot(step, rank + 1); slot++) {
        int expert = step->slot_to_expert[slot], rows = answer->slot_rows[slot];
        bool usable = expert != EPF_NO_EXPERT && !is_masked(step, rank);
        if (rows < 0)
            return "a slot has a negative count of rows";
        if (rows && !usable)
            return "an empty slot or a masked rank has rows";
        if (usable)
            sums[expert] = (expert_sum){sums[expert].rows + rows, rank + 1};
    }
    return sum_copies(step, answer, rank, sums);
}

const char *reference_answer_fault(const reference_step *step, const reference_answer *answer) {
    expert_sum *sums = reference_alloc(step->experts, sizeof *sums);
    const char *fault = NULL;
    for (int rank = 0; rank < step->ranks && !fault; rank++)
        fault = sum_rank(step, answer, rank, sums);
    for (int expert = 0; expert < step->experts && !fault; expert++)
        if (sums[expert].latest_rank && sums[expert].rows != step->rows[expert])
            fault = "an expert's slots do not have its rows";
    free(sums);
    return fault;
}

int64_t reference_busiest_time(const reference_step *step, const reference_answer *answer,
                               int weight_rows) {
    int64_t busiest = 0;
    for (int rank = 0; rank < step->ranks; rank++) {
        int64_t time = 0;
        for (int slot = first_slot(step, rank); slot < first_slot(step, rank + 1); slot++)
            if (answer->slot_rows[slot])
                time += epf_max(answer->slot_rows[slot], weight_rows);
        for (int at = rank * answer->spare_slots; at < (rank + 1) * answer->spare_slots; at++)
            if (answer->spare_rows[at])
                time += epf_max(answer->spare_rows[at], weight_rows) + answer->copy_cost;
        busiest = epf_max(busiest, time);
    }
    return busiest;
}

int64_t reference_busiest_active(const reference_step *step, const int32_t *slot_rows) {
    int64_t busiest = 0;
    for (int rank = 0; rank < step->ranks; rank++) {
        int64_t active = 0;
        for (int slot = first_slot(step, rank); slot < first_slot(step, rank + 1); slot++)
            active += slot_rows[slot] > 0;
        busiest = epf_max(busiest, active);
    }
    return busiest;
}
