// Ranks are processes, and one is killed or stopped at a seeded point of a step. The others name it
// and no other, mask it, go on with every row checked while it wakes, and take in a replacement.
//
// EPFLOW_FAULT_TRIALS is the number of trials, and EPFLOW_FAULT_SEED the first one's seed.
#include "layer.h"

#include "support/random.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define DEADLINE_SECONDS 1.0
#define PATIENT_SECONDS 30.0
#define LIFETIME_SECONDS 120
#define SEED_NAME "EPFLOW_FAULT_SEED"

// A timer strikes anywhere. The others strike as the victim's call first touches a certain row.
typedef enum injection {
    BY_TIMER,
    IN_INPUT,
    IN_RECEIVED,
    IN_OUTPUT,
    BLOWS
} injection;

typedef struct trial {
    int ranks, victim, mode, signal;
    injection injection;
    int row, microseconds;
    bool returns; // a stopped victim rejoins, and no replacement comes
} trial;

static int setting(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : otherwise;
}

static trial draw_trial(int seed) {
    uint64_t state = (uint64_t)seed;
    bool traps = test_backend == EPF_BACKEND_CPU && sysconf(_SC_PAGESIZE) == LAYER_ROW_BYTES;
    trial drawn = {.signal = (seed ^ seed / MODES) % 2 ? SIGKILL : SIGSTOP, .mode = seed % MODES};
    // A GPU takes seconds to start in each process.
    drawn.ranks =
        test_backend == EPF_BACKEND_CPU ? (int)random_between(&state, 2, MOST_LAYER_RANKS) : 3;
    drawn.victim = (int)random_between(&state, 0, drawn.ranks - 1);
    drawn.injection = traps ? (injection)random_between(&state, 0, BLOWS - 1) : BY_TIMER;
    drawn.row = (int)random_between(&state, 0, LAYER_TOKENS - 1);
    drawn.microseconds = (int)random_between(&state, 1, 20000);
    drawn.returns = drawn.signal == SIGSTOP && random_between(&state, 0, 1);
    return drawn;
}

static void signal_after(int signal, long microseconds) {
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = signal};
    struct itimerspec when = {.it_value = {microseconds / 1000000, microseconds % 1000000 * 1000}};
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    CHECK(timer_settime(timer, 0, &when, NULL) == 0);
}

static struct {
    void *row;
    int signal;
} trap;

// After a stop, the access that fell into the trap is made again, and the call goes on.
static void spring_trap(int fault) {
    signal(fault, SIG_DFL);
    mprotect(trap.row, LAYER_ROW_BYTES, PROT_READ | PROT_WRITE); // NOLINT(*-signal-handler)
    raise(trap.signal);
}

static void set_trap(const trial *plan, injection place, layer_row *rows) {
    if (plan->injection != place)
        return;
    trap.row = rows[plan->row];
    trap.signal = plan->signal;
    CHECK(signal(SIGSEGV, spring_trap) != SIG_ERR);
    CHECK(mprotect(trap.row, LAYER_ROW_BYTES, PROT_NONE) == 0);
}

// A stopped rank finds out that it has been masked, and takes no result for whole.
static void be_struck(const trial *plan, layer *self, uint64_t step) {
    epf_status status = EPF_OK;
    if (plan->injection == BY_TIMER) {
        signal_after(plan->signal, plan->microseconds);
        for (; status == EPF_OK; step++) {
            layer_load(self, step);
            (void)layer_dispatch(self);
            status = layer_combine(self);
        }
    } else {
        layer_load(self, step);
        set_trap(plan, IN_INPUT, self->input);
        (void)layer_dispatch(self);
        set_trap(plan, IN_RECEIVED, self->received);
        set_trap(plan, IN_OUTPUT, self->output);
        status = layer_combine(self);
        // In direct placement only peers read some rows.
        (void)*(volatile float *)trap.row;
        status = status == EPF_OK ? epf_group_check(self->group) : status;
    }
    CHECK_FAILS(status, EPF_ERROR_ABORTED, "has been masked");
    CHECK_FAILS(epf_group_mask(self->group, NULL), EPF_ERROR_ABORTED, "has been masked");
}

// The victim's writes come while this step's rows lie in the windows and in the output.
static void step_while_victim_wakes(layer *self, pid_t victim) {
    bool halves = !(self->mode & HIGH_THROUGHPUT);
    layer_load(self, 1000);
    if (halves)
        CHECK_OK(epf_dispatch_send(self->group, &self->handle, &self->dispatch, self->stream));
    else
        CHECK_OK(layer_dispatch(self));
    usleep(20000);
    if (victim)
        kill(victim, SIGCONT);
    usleep(50000);
    if (halves)
        CHECK_OK(epf_receive(self->group, &self->handle, self->stream));
    layer_check_dispatch(self, EPF_OK);
    CHECK_OK(layer_combine(self));
    layer_check_combine(self, EPF_OK);
}

static void survive(const trial *plan, layer *self, uint64_t step, pid_t victim) {
    epf_status status = EPF_OK;
    double began = 0;
    while (status == EPF_OK) {
        began = clock_us();
        status = layer_step(self, step++);
    }
    double seconds = (clock_us() - began) / 1e6;
    CHECK_FAILS(status, EPF_ERROR_TIMEOUT, "stayed silent");
    CHECK_THAT(seconds <= DEADLINE_SECONDS + 1, "the step took %.2f s", seconds);
    CHECK_THAT(ranks_of(self->group, epf_group_get_silent_ranks) == 1u << plan->victim, "%s",
               epf_last_error());

    CHECK_OK(epf_group_mask(self->group, NULL));
    CHECK(ranks_of(self->group, epf_group_get_masked_ranks) == 1u << plan->victim);
    CHECK_OK(epf_group_set_timeout(self->group, PATIENT_SECONDS));
    bool wakes = plan->signal == SIGSTOP && self->rank == (plan->victim == 0);
    step_while_victim_wakes(self, wakes ? victim : 0);
    for (step = 1001; step < 1010; step++)
        CHECK_OK(layer_step(self, step));
}

static epf_bootstrap open_bootstrap(const rank_context *self, const char *occasion, int rank,
                                    int ranks) {
    char name[sizeof self->name + 16];
    epf_bootstrap bootstrap = {.size = sizeof bootstrap};
    snprintf(name, sizeof name, "%s-%s", self->name, occasion);
    CHECK_OK(epf_bootstrap_open_local(name, rank, ranks, PATIENT_SECONDS, &bootstrap));
    return bootstrap;
}

static void go_on_whole(layer *self) {
    CHECK(ranks_of(self->group, epf_group_get_masked_ranks) == 0);
    CHECK_OK(epf_group_set_timeout(self->group, PATIENT_SECONDS));
    for (uint64_t step = 2000; step < 2005; step++)
        CHECK_OK(layer_step(self, step));
    layer_close(self);
    epf_group_destroy(self->group);
}

static void replace(rank_context *context, const trial *plan) {
    layer self;
    context->bootstrap = open_bootstrap(context, "again", plan->victim, plan->ranks);
    layer_open(&self, create_group(context, layer_config(plan->ranks)), plan->mode);
    go_on_whole(&self);
}

// The process after the last rank is the replacement.
static void take_part(rank_context *context) {
    const trial plan = draw_trial(setting(SEED_NAME, 0));
    // No process outlives a failed trial, not even a stopped one.
    signal_after(SIGKILL, LIFETIME_SECONDS * 1000000L);
    if (context->rank == plan.ranks) {
        replace(context, &plan);
        return;
    }
    layer self;
    pid_t own = getpid(), pids[MOST_LAYER_RANKS];
    context->bootstrap = open_bootstrap(context, "first", context->rank, plan.ranks);
    layer_open(&self, create_group(context, layer_config(plan.ranks)), plan.mode);
    layer_capture(&self);
    uint64_t step = 0;
    while (step < 2 + (uint64_t)plan.row % 4)
        CHECK_OK(layer_step(&self, step++));
    CHECK(!context->bootstrap.allgather(context->bootstrap.context, &own, pids, sizeof own));
    epf_bootstrap_close_local(&context->bootstrap);

    CHECK_OK(epf_group_set_timeout(self.group, DEADLINE_SECONDS));
    if (self.rank != plan.victim)
        survive(&plan, &self, step, pids[plan.victim]);
    else
        be_struck(&plan, &self, step);
    if (self.rank == plan.victim && !plan.returns) {
        layer_close(&self);
        epf_group_destroy(self.group);
        return;
    }
    context->bootstrap = open_bootstrap(context, "again", context->rank, plan.ranks);
    CHECK_OK(epf_group_rejoin(self.group, &context->bootstrap));
    go_on_whole(&self);
}

static void kills_and_stops(void) {
    int first = setting(SEED_NAME, 0);
    int trials = setting("EPFLOW_FAULT_TRIALS", test_backend == EPF_BACKEND_CPU ? MODES : 2);
    for (int seed = first; seed < first + trials; seed++) {
        char text[16];
        trial plan = draw_trial(seed);
        snprintf(text, sizeof text, "%d", seed);
        setenv(SEED_NAME, text, 1);
        printf("seed %d: rank %d of %d is %s, in mode %d, by blow %d\n", seed, plan.victim,
               plan.ranks, plan.signal == SIGKILL ? "killed" : "stopped", plan.mode,
               plan.injection);
        fflush(stdout);
        int processes = plan.ranks + !plan.returns;
        run_ranks((rank_run){.function = take_part,
                             .ranks = processes,
                             .processes = processes,
                             .own_bootstrap = true,
                             .killed_processes = plan.signal == SIGKILL});
    }
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(kills_and_stops)};
    become_ranks_if_asked(argc, argv);
    return run_cases(argc, argv, cases, sizeof cases / sizeof *cases);
}
