// NCCL and a GPU's stream for one rank, as strict as NCCL's user guide: a call that it forbids
// fails the test. The linker sends the plug-in's calls here.
#ifndef EPF_TESTS_GROUP_FAKE_NCCL_H
#define EPF_TESTS_GROUP_FAKE_NCCL_H

#include <nccl.h>
#include <stdatomic.h>
#include <stdbool.h>

// The plug-in's groups are numbered from 1, and the first connects the ranks.
typedef struct fake_nccl {
    // What goes wrong.
    bool blocks;               // as under NCCL_COMM_BLOCKING=1
    bool creation_hangs;       // until an abort
    ncclResult_t creation_end; // what creation gives otherwise
    int hanging_launch;        // this group never reaches the stream
    int hanging_kernel;        // this group's kernel runs until an abort
    int failing_group;         // this group ends with `failure`
    ncclResult_t failure;
    // What has happened.
    atomic_int groups, host_waits, aborts, destroys;
} fake_nccl;

extern fake_nccl fake;

// While no communicator exists.
void fake_nccl_reset(void);

#endif
