// The activation alone on the CPU: how its rows are divided among threads.
#include "core/cpu_isa.h"
#include "core/thread_pool.h"
#include "experts/activation/activation.h"

// Of the activation's elements. A thread is woken only for some 50 us of work.
#define ELEMENTS_PER_TASK (1 << 15)
#define ELEMENTS_PER_THREAD (1 << 17)

typedef struct row_tasks {
    const epf_activation_pass *pass;
    epf_row_activator *activate;
    int64_t rows, task_rows;
} row_tasks;

static epf_row_activator *row_activator(void) {
#ifdef __x86_64__
    static epf_row_activator *const activators[EPF_ISA_COUNT] = {
        epf_activate_portable, epf_activate_avx2, epf_activate_avx512};
    return activators[epf_cpu_isa()];
#else
    return epf_activate_portable;
#endif
}

static void run_task(const void *context, int64_t index) {
    const row_tasks *tasks = context;
    int64_t first = index * tasks->task_rows;
    tasks->activate(tasks->pass, first, epf_min(tasks->task_rows, tasks->rows - first));
}

void epf_activate_cpu(const epf_activation_pass *pass) {
    row_tasks tasks = {pass, row_activator(), epf_activation_rows(pass),
                       epf_div_up(ELEMENTS_PER_TASK, pass->width)};
    int64_t threads = tasks.rows * pass->width / ELEMENTS_PER_THREAD;
    if (pass->args.threads)
        threads = epf_min(threads, pass->args.threads);
    epf_run_tasks(run_task, &tasks, epf_div_up(tasks.rows, tasks.task_rows), threads);
}
