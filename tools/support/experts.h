// Seeded random experts of any format, and copies of them on either back end.
#ifndef EPF_SUPPORT_EXPERTS_H
#define EPF_SUPPORT_EXPERTS_H

#include <epflow/experts.h>

// `shape` with arrays in host memory. Both products keep the magnitude of their inputs, and
// neighbouring scales differ by up to four times, so that a wrong one shows.
epf_experts random_experts(epf_experts shape, bool biased, uint64_t seed);

// A stack on `backend` of the `count` experts that `ids` lists; NULL lists the first ones. `from`
// may be on either back end.
epf_experts copy_experts(const epf_experts *from, const int32_t *ids, int32_t count,
                         epf_backend backend, epf_stream stream);

void free_experts(const epf_experts *experts);

// Of one expert, with its scales and biases.
int64_t expert_bytes(const epf_experts *experts);

// Fills [rows, hidden] with values of variance near 1, whose magnitude differs from one block of
// 128 to the next.
void random_rows(void *rows, epf_dtype dtype, int64_t count, int64_t hidden, uint64_t seed);

#endif
