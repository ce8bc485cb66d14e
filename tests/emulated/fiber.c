#include "fiber.h"

#include <pthread.h>
#include <stdbool.h>

// NULL without the sanitizer.
__attribute__((weak)) void __sanitizer_start_switch_fiber(void **fake_stack, const void *stack,
                                                          size_t bytes);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void *fake_stack, const void **old_stack,
                                                           size_t *old_bytes);

// What fiber_jump leaves on a stack. No kernel changes the floating-point modes.
typedef struct saved_registers {
    void *r15, *r14, *r13, *r12;
    void (*rbx)(void);
    void *rbp;
    void (*resume)(void);
} saved_registers;

void fiber_jump(void **from, void *to);
void fiber_begin(void);
void fiber_enter(void (*entry)(void));

__asm__(".pushsection .text\n"
        "fiber_jump:\n"
        "    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "    mov %rsp, (%rdi)\n"
        "    mov %rsi, %rsp\n"
        "    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "    ret\n"
        "fiber_begin:\n"
        "    .cfi_startproc\n"
        "    .cfi_undefined %rip\n" // where a backtrace ends
        "    mov %rbx, %rdi\n"
        "    call fiber_enter\n"
        "    ud2\n"
        "    .cfi_endproc\n"
        ".popsection\n");

// Whether the sanitizer has been told of the switch under way.
static _Thread_local bool is_announced;

// Code that runs on a fibre is compiled without fake stacks, so there are none to pass on.
static void arrive(void) {
    if (is_announced)
        __sanitizer_finish_switch_fiber(NULL, NULL, NULL);
    is_announced = false;
}

__attribute__((used)) void fiber_enter(void (*entry)(void)) {
    arrive();
    entry();
}

void fiber_prepare(fiber *fresh, const fiber_stacks *stacks, void *stack_end, void (*entry)(void)) {
    saved_registers *saved = (saved_registers *)stack_end - 1;
    *saved = (saved_registers){.rbx = entry, .resume = fiber_begin};
    *fresh = (fiber){saved, stacks};
}

void fiber_adopt(fiber *own, fiber_stacks *stack) {
    pthread_attr_t attributes;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstack(&attributes, &stack->start, &stack->bytes);
    pthread_attr_destroy(&attributes);
    own->stacks = stack;
}

void fiber_switch(fiber *from, const fiber *to) {
    if (from->stacks != to->stacks && __sanitizer_start_switch_fiber) {
        __sanitizer_start_switch_fiber(NULL, to->stacks->start, to->stacks->bytes);
        is_announced = true;
    }
    fiber_jump(&from->pointer, to->pointer);
    arrive();
}
