#include "bench_mpi/plain.h"

#include "exchange/cpu/kernels.h"
#include "reference/exchange.h"

#include <mpi.h>
#include <stdlib.h>
#include <string.h>

typedef struct meta {
    int32_t id;
    float weight;
} meta;

// A bin is an expert, or by token a rank.
struct plain_exchange {
    plain_problem problem;
    int bins_a_rank, bins;
    size_t row_bytes;
    MPI_Datatype row, metadata;
    int *sent, *received, *next;                                      // [bins]
    int *send_counts, *send_starts, *receive_counts, *receive_starts; // [ranks]
    int32_t *places;                                                  // [tokens][topk], or -1
    char *packed, *by_source;
    meta *packed_metadata, *received_metadata;
};

plain_exchange *plain_create(const plain_problem *problem) {
    plain_exchange *self = reference_alloc(1, sizeof *self);
    int64_t choices = problem->tokens * problem->topk;
    self->problem = *problem;
    self->bins_a_rank = problem->by_token ? 1 : problem->local_experts;
    self->bins = problem->ranks * self->bins_a_rank;
    self->row_bytes = (size_t)problem->hidden * sizeof(uint16_t);
    MPI_Type_contiguous((int)self->row_bytes, MPI_BYTE, &self->row);
    MPI_Type_contiguous(problem->topk * (int)sizeof(meta), MPI_BYTE, &self->metadata);
    MPI_Type_commit(&self->row);
    MPI_Type_commit(&self->metadata);
    self->sent = reference_alloc(3 * self->bins + 4 * problem->ranks, sizeof(int));
    self->received = self->sent + self->bins;
    self->next = self->received + self->bins;
    self->send_counts = self->next + self->bins;
    self->send_starts = self->send_counts + problem->ranks;
    self->receive_counts = self->send_starts + problem->ranks;
    self->receive_starts = self->receive_counts + problem->ranks;
    self->places = reference_alloc(choices, sizeof *self->places);
    self->packed = reference_alloc(choices, self->row_bytes);
    self->by_source = reference_alloc(problem->capacity, self->row_bytes);
    self->packed_metadata = reference_alloc(choices * problem->topk, sizeof(meta));
    self->received_metadata = reference_alloc(problem->capacity * problem->topk, sizeof(meta));
    return self;
}

void plain_destroy(plain_exchange *self) {
    MPI_Type_free(&self->row);
    MPI_Type_free(&self->metadata);
    free(self->sent);
    free(self->places);
    free(self->packed);
    free(self->by_source);
    free(self->packed_metadata);
    free(self->received_metadata);
    free(self);
}

// -1 if an earlier choice of the token has sent its row there.
static int bin_of(const plain_problem *problem, int64_t choice) {
    if (!problem->by_token)
        return problem->ids[choice];
    int rank = problem->ids[choice] / problem->local_experts;
    for (int64_t other = choice - choice % problem->topk; other < choice; other++)
        if (problem->ids[other] / problem->local_experts == rank)
            return -1;
    return rank;
}

static int total_by_rank(const plain_exchange *self, const int *bins, int *counts, int *starts) {
    int total = 0;
    for (int rank = 0; rank < self->problem.ranks; rank++) {
        starts[rank] = total;
        for (int bin = 0; bin < self->bins_a_rank; bin++)
            total += bins[rank * self->bins_a_rank + bin];
        counts[rank] = total - starts[rank];
    }
    return total;
}

static void pack(plain_exchange *self) {
    const plain_problem *problem = &self->problem;
    int64_t choices = problem->tokens * problem->topk;
    memset(self->sent, 0, (size_t)self->bins * sizeof(int));
    for (int64_t choice = 0; choice < choices; choice++) {
        self->places[choice] = bin_of(problem, choice);
        if (self->places[choice] >= 0)
            self->sent[self->places[choice]]++;
    }
    for (int bin = 0, start = 0; bin < self->bins; start += self->sent[bin++])
        self->next[bin] = start;
    for (int64_t choice = 0; choice < choices; choice++) {
        if (self->places[choice] < 0)
            continue;
        int64_t token = choice / problem->topk, place = self->next[self->places[choice]]++;
        self->places[choice] = (int32_t)place;
        memcpy(self->packed + place * self->row_bytes, problem->input + token * self->row_bytes,
               self->row_bytes);
        for (int k = 0; problem->by_token && k < problem->topk; k++)
            self->packed_metadata[place * problem->topk + k] =
                (meta){problem->ids[token * problem->topk + k],
                       problem->weights[token * problem->topk + k]};
    }
}

// Between the order (source, expert) in which rows travel and the order (expert, source).
static void regroup(plain_exchange *self, char *by_expert, bool to_experts) {
    memcpy(self->next, self->receive_starts, (size_t)self->problem.ranks * sizeof(int));
    for (int expert = 0; expert < self->bins_a_rank; expert++) {
        for (int source = 0; source < self->problem.ranks; source++) {
            int rows = self->received[source * self->bins_a_rank + expert];
            char *by_source = self->by_source + self->next[source] * self->row_bytes;
            memcpy(to_experts ? by_expert : by_source, to_experts ? by_source : by_expert,
                   rows * self->row_bytes);
            by_expert += rows * self->row_bytes;
            self->next[source] += rows;
        }
    }
}

int64_t plain_dispatch(plain_exchange *self, char *received) {
    bool by_token = self->problem.by_token;
    pack(self);
    MPI_Alltoall(self->sent, self->bins_a_rank, MPI_INT, self->received, self->bins_a_rank, MPI_INT,
                 MPI_COMM_WORLD);
    total_by_rank(self, self->sent, self->send_counts, self->send_starts);
    int rows = total_by_rank(self, self->received, self->receive_counts, self->receive_starts);
    MPI_Alltoallv(self->packed, self->send_counts, self->send_starts, self->row,
                  by_token ? received : self->by_source, self->receive_counts, self->receive_starts,
                  self->row, MPI_COMM_WORLD);
    if (by_token)
        MPI_Alltoallv(self->packed_metadata, self->send_counts, self->send_starts, self->metadata,
                      self->received_metadata, self->receive_counts, self->receive_starts,
                      self->metadata, MPI_COMM_WORLD);
    else
        regroup(self, received, true);
    return rows;
}

void plain_combine(plain_exchange *self, const char *results, char *output) {
    const plain_problem *problem = &self->problem;
    if (!problem->by_token)
        regroup(self, (char *)results, false);
    MPI_Alltoallv(problem->by_token ? results : self->by_source, self->receive_counts,
                  self->receive_starts, self->row, self->packed, self->send_counts,
                  self->send_starts, self->row, MPI_COMM_WORLD);
    for (int64_t token = 0; token < problem->tokens; token++) {
        epf_weighted_row rows[EPF_MAX_TOPK];
        int count = 0;
        for (int64_t choice = token * problem->topk; choice < (token + 1) * problem->topk; choice++)
            if (self->places[choice] >= 0)
                rows[count++] =
                    (epf_weighted_row){self->packed + self->places[choice] * self->row_bytes,
                                       problem->by_token ? 1.0f : problem->weights[choice]};
        epf_cpu_row_kernels()->sum(EPF_BFLOAT16, rows, count, output + token * self->row_bytes, 0,
                                   problem->hidden);
    }
}
