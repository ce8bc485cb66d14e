// What a kernel's code asks of the emulator. One emulated thread of the process runs at a time.
#ifndef EPF_TESTS_EMULATED_KERNEL_H
#define EPF_TESTS_EMULATED_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define EMULATED_MOST_PARAMETERS 16

typedef struct emulated_signature {
    void (*call)(const void *kernel, const void *const *arguments);
    int lanes; // that the kernel was compiled for
    int parameters;
    size_t sizes[EMULATED_MOST_PARAMETERS];
} emulated_signature;

// Any thread may call it, any number of times.
void emulated_register(const void *kernel, const emulated_signature *signature);

typedef struct emulated_index {
    unsigned x, y, z;
} emulated_index;

// Of the running thread.
extern emulated_index threadIdx, blockIdx, blockDim, gridDim;
extern void *emulated_dynamic_shared;

// Threads that meet must all be in the same one of these.
typedef enum emulated_collective {
    EMULATED_BARRIER,
    EMULATED_BARRIER_AND,
    EMULATED_BARRIER_OR,
    EMULATED_BARRIER_COUNT,
    EMULATED_WARP_SYNC,
    EMULATED_BALLOT,
    EMULATED_SHUFFLE,
    EMULATED_SHUFFLE_UP,
    EMULATED_SHUFFLE_DOWN,
    EMULATED_SHUFFLE_XOR,
    EMULATED_MATCH,
    EMULATED_REDUCE_ADD,
    EMULATED_REDUCE_MIN,
    EMULATED_REDUCE_MAX,
    EMULATED_REDUCE_AND,
    EMULATED_REDUCE_OR,
    EMULATED_COLLECTIVES
} emulated_collective;

// Gives the number of threads that voted for.
int emulated_barrier(emulated_collective kind, bool vote);
// `mask` must name every lane. `operand` is a shuffle's lane or distance. A reduction takes its
// values as signed.
uint64_t emulated_warp_collective(emulated_collective kind, uint64_t mask, uint64_t value,
                                  int operand);

// Besides collectives, these are the places where another thread may get its turn. A loop that
// waits for another thread must pass through one of the first three.
void emulated_poll(void);
void emulated_sleep(void);
void emulated_atomic(void);
void emulated_signal(void); // follows the store of a flag

// Runs far slower than real time while any kernel has work, so that only waiting meets a deadline.
uint64_t emulated_now_ns(void);

// Names the running thread and where it is, and ends the process.
__attribute__((noreturn, format(printf, 1, 2))) void emulated_fail(const char *format, ...);

#ifdef __cplusplus
}
#endif
#endif
