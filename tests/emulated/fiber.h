// Fibres on x86-64. A switch makes no system call, and tells the address sanitizer if it is there.
#ifndef EPF_TESTS_EMULATED_FIBER_H
#define EPF_TESTS_EMULATED_FIBER_H

#include <stddef.h>

// Memory that holds one stack or many. The sanitizer takes it for one, which spares it most
// switches.
typedef struct fiber_stacks {
    void *start;
    size_t bytes;
} fiber_stacks;

typedef struct fiber {
    void *pointer; // into its stack, while it is not running
    const fiber_stacks *stacks;
} fiber;

// The first switch to it calls `entry`, which must not return. `stack_end` is aligned to 16 bytes.
void fiber_prepare(fiber *fresh, const fiber_stacks *stacks, void *stack_end, void (*entry)(void));
// Makes `own` and `stack` stand for the calling thread.
void fiber_adopt(fiber *own, fiber_stacks *stack);
void fiber_switch(fiber *from, const fiber *to);

#endif
