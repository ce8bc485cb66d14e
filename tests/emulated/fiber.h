// Fibres on x86-64. A switch makes no system call, and tells the address sanitizer if it is there.
#ifndef EPF_TESTS_EMULATED_FIBER_H
#define EPF_TESTS_EMULATED_FIBER_H

#include <stdbool.h>
#include <stddef.h>

typedef struct fiber {
    void *pointer; // into its stack, while it is not running
    const void *stack;
    size_t stack_bytes;
} fiber;

// The first switch to it calls `entry`, which must not return. The stack's end is aligned to 16.
void fiber_prepare(fiber *fresh, void *stack, size_t bytes, void (*entry)(void));
// Stands for the calling thread's own stack.
void fiber_adopt(fiber *own);
// If `from` has ended, nothing may switch back to it.
void fiber_switch(fiber *from, const fiber *to, bool has_ended);

#endif
