// `--link pcie`: the group memory of every rank but 0 lies in pinned host memory. Rank 0's kernels
// then write to their peers over PCIe, and read their own windows from the GPU's memory.
#ifndef EPF_BENCH_LINK_H
#define EPF_BENCH_LINK_H

#include "group/group.h"

#define LINK_CHOICES "none|pcie"
#define LINK_HELP "cuda, ll: time rank 0, which reaches its peers over PCIe to host memory"

// Ends the program unless a link can be had with these.
void require_link(epf_backend backend, int64_t ranks);

// One rank's part in creating a group of this process's threads.
epf_group *create_local_group(const epf_group_config *config, int rank, int ranks, bool link);

// Bytes a microsecond that a kernel writes to such memory as the peers'.
double measure_link_rate(void);

// The fields of a link that carried `sent_bytes` from rank 0.
void report_link(uint64_t sent_bytes, double link_rate);

#endif
