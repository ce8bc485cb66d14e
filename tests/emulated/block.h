// One block of a grid, with a fibre for each of its threads.
#ifndef EPF_TESTS_EMULATED_BLOCK_H
#define EPF_TESTS_EMULATED_BLOCK_H

#include "kernel.h"

#define EMULATED_MOST_THREADS 1024

typedef struct emulated_grid {
    const void *kernel;
    const emulated_signature *signature;
    emulated_index blocks, threads;
    size_t shared_bytes;
} emulated_grid;

typedef struct emulated_block emulated_block;

typedef enum emulated_turn {
    EMULATED_ENDED,
    EMULATED_WORKED,
    EMULATED_WAITED // its threads are polling, and none has passed a barrier or ended
} emulated_turn;

// Room for one block after another. Only the thread of the host that made it may use it, since its
// static shared memory is that thread's local storage.
emulated_block *emulated_block_create(void);
// `grid` and `arguments` last until the block has ended. `seed` decides the order of its threads.
void emulated_block_start(emulated_block *block, const emulated_grid *grid,
                          const void *const *arguments, uint64_t number, uint64_t seed);
// Runs the block for a random while, or until all of its threads wait. One block runs at a time.
emulated_turn emulated_block_run(emulated_block *block);

#endif
