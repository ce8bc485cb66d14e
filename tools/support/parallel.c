#include "support/parallel.h"

#include "support/device.h"

#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct worker {
    pthread_t thread;
    void (*work)(void *context, int index);
    void *context;
    int index;
} worker;

static void *run_worker(void *argument) {
    worker *self = argument;
    self->work(self->context, self->index);
    return NULL;
}

void run_threads(int count, void (*work)(void *context, int index), void *context) {
    worker *workers = device_alloc(EPF_BACKEND_CPU, (size_t)count * sizeof *workers);
    for (int index = 0; index < count; index++) {
        workers[index] = (worker){.work = work, .context = context, .index = index};
        int error = pthread_create(&workers[index].thread, NULL, run_worker, &workers[index]);
        if (error) {
            fprintf(stderr, "cannot start thread %d of %d: %s\n", index + 1, count,
                    strerror(error));
            exit(1);
        }
    }
    for (int index = 0; index < count; index++)
        pthread_join(workers[index].thread, NULL);
    free(workers);
}

int usable_cores(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}
