#include "fiber.h"

#include <pthread.h>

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

__attribute__((used)) void fiber_enter(void (*entry)(void)) {
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(NULL, NULL, NULL);
    entry();
}

void fiber_prepare(fiber *fresh, void *stack, size_t bytes, void (*entry)(void)) {
    saved_registers *saved = (saved_registers *)((char *)stack + bytes) - 1;
    *saved = (saved_registers){.rbx = entry, .resume = fiber_begin};
    *fresh = (fiber){saved, stack, bytes};
}

void fiber_adopt(fiber *own) {
    pthread_attr_t attributes;
    void *stack = NULL;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstack(&attributes, &stack, &own->stack_bytes);
    pthread_attr_destroy(&attributes);
    own->stack = stack;
}

void fiber_switch(fiber *from, const fiber *to, bool has_ended) {
    void *fake_stack = NULL;
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(has_ended ? NULL : &fake_stack, to->stack, to->stack_bytes);
    fiber_jump(&from->pointer, to->pointer);
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(fake_stack, NULL, NULL);
}
