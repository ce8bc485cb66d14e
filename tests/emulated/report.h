// The emulator's settings, and how it ends the process when a kernel or the machine fails it.
#ifndef EPF_TESTS_EMULATED_REPORT_H
#define EPF_TESTS_EMULATED_REPORT_H

#include <stddef.h>
#include <stdint.h>

// EPFLOW_EMULATED_SEED and EPFLOW_EMULATED_SMS.
uint64_t emulated_seed(void);
int emulated_sms(void);

// Zeros.
void *emulated_allocate(size_t bytes);

// Of the calling fibre, with files and lines where addr2line is installed.
void emulated_print_backtrace(void);
// Also prints the settings.
_Noreturn void emulated_exit(void);
_Noreturn void emulated_give_up(const char *why);

#endif
