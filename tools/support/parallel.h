// Host threads for the tests and the benchmark: ranks on the CPU, and the work of checking.
#ifndef EPF_SUPPORT_PARALLEL_H
#define EPF_SUPPORT_PARALLEL_H

// Calls `work` with each index below `count`, on a thread each, and waits for all.
void run_threads(int count, void (*work)(void *context, int index), void *context);

// The cores that this process may use.
int usable_cores(void);

#endif
