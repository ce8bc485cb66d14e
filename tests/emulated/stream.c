// Each resident block has a worker, a thread of the host. One worker has the turn: it runs its
// block for a while, and then draws who is next among all resident blocks, and the grids that have
// room for another. Each stream has all SMs to itself, as if every rank had its own GPU.
#include "stream.h"

#include "report.h"
#include "support/random.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define NS_PER_SECOND 1000000000
#define MOST_BLOCKS_PER_SM 4
// The GPU is idle once its blocks have only waited for so many turns each.
#define IDLE_TURNS 4
#define PAUSE_STEP_NS 20000
#define LONGEST_PAUSE_NS 1000000
#define BUSY_CLOCK_DIVISOR 256

struct emulated_stream {
    emulated_stream *next;
    bool is_destroyed;
    emulated_operation *first, *last;
    uint64_t submitted, completed;
    pthread_cond_t has_completed;
    // Of the first operation, if it is a launch.
    uint64_t started_blocks, ended_blocks;
    const void *arguments[EMULATED_MOST_PARAMETERS];
};

typedef struct worker {
    struct worker *next;
    pthread_cond_t has_turn;
    emulated_stream *stream; // of its block, or NULL
    bool is_new_block;
    uint64_t block_number, block_seed;
} worker;

// The lock guards all of this, and the streams and workers. None of those is ever freed.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_new_work = PTHREAD_COND_INITIALIZER;
static emulated_stream *streams;
static worker *workers, *turn; // No one has the turn while there is nothing to run.
static int64_t resident, waited_turns;
static uint64_t random_state;
static int sms;
// The worker that has the turn also reads this without the lock, and no other writes it.
static uint64_t clock_ns = NS_PER_SECOND;

uint64_t emulated_now_ns(void) {
    return clock_ns;
}

static int64_t host_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

// ---- Operations ----

static size_t aligned(size_t bytes) {
    size_t alignment = _Alignof(emulated_operation);
    return (bytes + alignment - 1) / alignment * alignment;
}

emulated_operation *emulated_operation_create(const emulated_operation *fields) {
    emulated_operation *operation =
        aligned_alloc(_Alignof(emulated_operation), sizeof *fields + aligned(fields->data_bytes));
    if (!operation)
        emulated_give_up("there is no memory for a stream's work");
    *operation = *fields;
    operation->next = NULL;
    return operation;
}

size_t emulated_argument_offset(const emulated_signature *signature, int count) {
    size_t offset = 0;
    for (int at = 0; at < count; at++)
        offset += aligned(signature->sizes[at]);
    return offset;
}

static uint64_t volume(emulated_index size) {
    return (uint64_t)size.x * size.y * size.z;
}

static bool has_passed(emulated_mark mark) {
    return !mark.stream || mark.stream->completed >= mark.operations;
}

// Does the stream's first operation, unless it is for the workers or must wait.
static bool try_to_complete(emulated_stream *stream) {
    emulated_operation *operation = stream->first;
    if (!operation || !has_passed(operation->awaited) ||
        stream->ended_blocks < volume(operation->grid.blocks))
        return false;
    if (operation->kind == EMULATED_COPY)
        memmove(operation->to, operation->from ? operation->from : operation->data,
                operation->bytes);
    if (operation->kind == EMULATED_FILL)
        memset(operation->to, operation->byte, operation->bytes);
    if (operation->kind == EMULATED_TIMESTAMP)
        *(int64_t *)operation->to = host_ns();
    stream->first = operation->next;
    stream->started_blocks = stream->ended_blocks = 0;
    stream->completed++;
    free(operation);
    pthread_cond_broadcast(&stream->has_completed);
    return true;
}

static void complete_operations(void) {
    for (bool any = true; any;) {
        any = false;
        for (emulated_stream *stream = streams; stream; stream = stream->next)
            while (try_to_complete(stream))
                any = true;
    }
}

// ---- The scheduler ----

static bool can_start_block(const emulated_stream *stream) {
    if (!stream->first || stream->started_blocks == volume(stream->first->grid.blocks))
        return false;
    uint64_t per_sm = EMULATED_MOST_THREADS / volume(stream->first->grid.threads);
    per_sm = per_sm < MOST_BLOCKS_PER_SM ? per_sm : MOST_BLOCKS_PER_SM;
    return stream->started_blocks - stream->ended_blocks < sms * per_sm;
}

static void *work(void *own);

// The oldest that is free, whose stacks are the likeliest to be in the cache.
static worker *free_worker(void) {
    worker **link = &workers;
    while (*link && (*link)->stream)
        link = &(*link)->next;
    if (*link)
        return *link;
    pthread_t thread;
    *link = emulated_allocate(sizeof **link);
    pthread_cond_init(&(*link)->has_turn, NULL);
    if (pthread_create(&thread, NULL, work, *link) != 0)
        emulated_give_up("a thread for another block cannot be started");
    pthread_detach(thread);
    return *link;
}

// Blocks start in the order of their numbers, as on a GPU.
static worker *start_block(emulated_stream *stream, worker *chosen) {
    const emulated_signature *signature = stream->first->grid.signature;
    for (int at = 0; stream->started_blocks == 0 && at < signature->parameters; at++)
        stream->arguments[at] = stream->first->data + emulated_argument_offset(signature, at);
    chosen->stream = stream;
    chosen->is_new_block = true;
    chosen->block_number = stream->started_blocks++;
    chosen->block_seed = random_bits(&random_state);
    resident++;
    return chosen;
}

// `self` is the calling worker, or NULL.
static void pass_turn(worker *self) {
    int64_t candidates = resident;
    for (emulated_stream *stream = streams; stream; stream = stream->next)
        candidates += can_start_block(stream);
    int64_t drawn = candidates ? random_between(&random_state, 0, candidates - 1) : -1;
    turn = NULL;
    for (worker *other = workers; other && !turn; other = other->next)
        if (other->stream && drawn-- == 0)
            turn = other;
    for (emulated_stream *stream = streams; stream && !turn; stream = stream->next)
        if (can_start_block(stream) && drawn-- == 0)
            turn = start_block(stream, self && !self->stream ? self : free_worker());
    if (turn && turn != self)
        pthread_cond_signal(&turn->has_turn);
}

// An idle GPU leaves the processor to the host's threads and the processes that it waits for.
static void keep_time(void) {
    static int64_t last_ns;
    int64_t idle_turns = waited_turns - IDLE_TURNS * resident;
    bool is_idle = resident > 0 && idle_turns >= 0;
    if (is_idle && idle_turns % resident == 0) {
        int64_t pause_ns = (idle_turns / resident + 1) * PAUSE_STEP_NS;
        int64_t end_ns = host_ns() + (pause_ns < LONGEST_PAUSE_NS ? pause_ns : LONGEST_PAUSE_NS);
        pthread_cond_clockwait(&has_new_work, &lock, CLOCK_MONOTONIC,
                               &(struct timespec){end_ns / NS_PER_SECOND, end_ns % NS_PER_SECOND});
    }
    int64_t now_ns = host_ns(), passed_ns = last_ns ? now_ns - last_ns : 0;
    clock_ns += (uint64_t)(is_idle ? passed_ns : passed_ns / BUSY_CLOCK_DIVISOR);
    last_ns = now_ns;
}

static void *work(void *own) {
    worker *self = own;
    emulated_block *block = emulated_block_create();
    pthread_mutex_lock(&lock);
    for (;;) {
        while (turn != self)
            pthread_cond_wait(&self->has_turn, &lock);
        emulated_stream *stream = self->stream;
        const emulated_grid *grid = &stream->first->grid;
        pthread_mutex_unlock(&lock);
        if (self->is_new_block)
            emulated_block_start(block, grid, stream->arguments, self->block_number,
                                 self->block_seed);
        self->is_new_block = false;
        emulated_turn outcome = emulated_block_run(block);
        pthread_mutex_lock(&lock);

        waited_turns = outcome == EMULATED_WAITED ? waited_turns + 1 : 0;
        if (outcome == EMULATED_ENDED) {
            self->stream = NULL;
            resident--;
            if (++stream->ended_blocks == volume(grid->blocks))
                complete_operations();
        }
        keep_time();
        pass_turn(self);
    }
    return NULL;
}

// ---- Streams ----

emulated_stream *emulated_stream_create(void) {
    pthread_mutex_lock(&lock);
    if (!streams) {
        random_state = emulated_seed();
        sms = emulated_sms();
    }
    emulated_stream **link = &streams;
    while (*link && (!(*link)->is_destroyed || (*link)->first))
        link = &(*link)->next;
    if (!*link) {
        *link = emulated_allocate(sizeof **link);
        pthread_cond_init(&(*link)->has_completed, NULL);
    }
    emulated_stream *stream = *link;
    stream->is_destroyed = false;
    pthread_mutex_unlock(&lock);
    return stream;
}

void emulated_stream_destroy(emulated_stream *stream) {
    pthread_mutex_lock(&lock);
    stream->is_destroyed = true;
    pthread_mutex_unlock(&lock);
}

void emulated_stream_submit(emulated_stream *stream, emulated_operation *operation) {
    pthread_mutex_lock(&lock);
    *(stream->first ? &stream->last->next : &stream->first) = operation;
    stream->last = operation;
    stream->submitted++;
    // No wait can be for this operation yet, so other streams are not affected.
    if (stream->first == operation && !try_to_complete(stream) && can_start_block(stream)) {
        waited_turns = 0;
        if (turn)
            pthread_cond_signal(&has_new_work);
        else
            pass_turn(NULL);
    }
    pthread_mutex_unlock(&lock);
}

emulated_mark emulated_stream_end(emulated_stream *stream) {
    pthread_mutex_lock(&lock);
    emulated_mark end = {stream, stream->submitted};
    pthread_mutex_unlock(&lock);
    return end;
}

bool emulated_has_passed(emulated_mark mark) {
    pthread_mutex_lock(&lock);
    bool passed = has_passed(mark);
    pthread_mutex_unlock(&lock);
    return passed;
}

static void await(emulated_mark mark) {
    while (!has_passed(mark))
        pthread_cond_wait(&mark.stream->has_completed, &lock);
}

void emulated_await(emulated_mark mark) {
    pthread_mutex_lock(&lock);
    await(mark);
    pthread_mutex_unlock(&lock);
}

void emulated_await_all_streams(void) {
    pthread_mutex_lock(&lock);
    for (emulated_stream *stream = streams; stream; stream = stream->next)
        await((emulated_mark){stream, stream->submitted});
    pthread_mutex_unlock(&lock);
}
