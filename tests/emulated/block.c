// A thread runs until it must wait, and then a random lane of the same warp goes on. Once none can,
// and now and then before, a random warp does. So lanes are never in lockstep, and warps drift as
// far apart as their barriers allow.
#include "block.h"

#include "fiber.h"
#include "report.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MOST_LANES 64
#define MOST_WARPS (EMULATED_MOST_THREADS / 32)
// The odd part keeps the stacks' ends from sharing a set of the cache. The sanitizer allows 64 MiB
// for all.
#define STACK_BYTES ((size_t)(60 << 10) + 192)
#define SHARED_ALIGNMENT 1024
#define JUNK 0xcd

// A thread that has spent this much since its last barrier is taken to be waiting.
#define PATIENCE 256
#define POLL_COST 32
#define ATOMIC_COST 1
// The odds, one in so many, that another warp goes on, or another block in its place.
#define OTHER_WARP_ODDS 8
#define OTHER_BLOCK_ODDS 64
#define OTHER_BLOCK_AFTER_SIGNAL_ODDS 16

// Besides the collectives.
enum {
    RUNNABLE = EMULATED_COLLECTIVES,
    ENDED,
    STATES
};

static const char *const state_names[STATES] = {
    [EMULATED_BARRIER] = "at a barrier",
    [EMULATED_BARRIER_AND] = "at a barrier with an `and` vote",
    [EMULATED_BARRIER_OR] = "at a barrier with an `or` vote",
    [EMULATED_BARRIER_COUNT] = "at a barrier that counts",
    [EMULATED_WARP_SYNC] = "at a warp's barrier",
    [EMULATED_BALLOT] = "at a warp's vote",
    [EMULATED_SHUFFLE] = "at a shuffle",
    [EMULATED_SHUFFLE_UP] = "at a shuffle up",
    [EMULATED_SHUFFLE_DOWN] = "at a shuffle down",
    [EMULATED_SHUFFLE_XOR] = "at an xor shuffle",
    [EMULATED_MATCH] = "at a warp's match",
    [EMULATED_REDUCE_ADD] = "at a warp's sum",
    [EMULATED_REDUCE_MIN] = "at a warp's minimum",
    [EMULATED_REDUCE_MAX] = "at a warp's maximum",
    [EMULATED_REDUCE_AND] = "at a warp's `and`",
    [EMULATED_REDUCE_OR] = "at a warp's `or`",
    [ENDED] = "ended"};

typedef struct warp_state {
    uint64_t members, runnable, polling; // lanes
    // The collective under way. Only lanes that come to the same kind as the first count.
    uint64_t arrived;
    emulated_collective kind;
    uint64_t result;
    // A lane may come to the next collective before the others have read this one's values.
    int parity;
    uint64_t values[2][MOST_LANES];
} warp_state;

typedef struct thread_state {
    fiber fiber;
    warp_state *warp;
    emulated_index index;
    int lane, state, patience;
} thread_state;

struct emulated_block {
    fiber host;
    fiber_stacks host_stack, stacks;
    const emulated_grid *grid;
    const void *const *arguments;
    emulated_index index;
    void *dynamic_shared;
    uint64_t random;
    int lanes, warp_count, thread_count, ended;
    uint64_t runnable_warps;
    bool has_worked, is_reporting;
    // The barrier under way, as for a warp's collective.
    int arrived, votes, result;
    emulated_collective kind;
    warp_state warps[MOST_WARPS];
    thread_state threads[EMULATED_MOST_THREADS];
};

emulated_index threadIdx, blockIdx, blockDim, gridDim;
void *emulated_dynamic_shared;
static emulated_block *running_block;
static thread_state *running;

static uint64_t bit(int at) {
    return UINT64_C(1) << at;
}

static uint32_t draw(emulated_block *block) {
    block->random = block->random * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(block->random >> 40);
}

static bool one_in(emulated_block *block, unsigned odds) {
    return draw(block) % odds == 0;
}

// `width` is a power of two, and `set` is not empty.
static int draw_member(emulated_block *block, uint64_t set, int width) {
    uint64_t from_start = set & UINT64_MAX << (draw(block) & (width - 1));
    return __builtin_ctzll(from_start ? from_start : set);
}

static thread_state *draw_lane(emulated_block *block, int warp) {
    return &block->threads[warp * block->lanes +
                           draw_member(block, block->warps[warp].runnable, block->lanes)];
}

static thread_state *draw_thread(emulated_block *block) {
    return draw_lane(block, draw_member(block, block->runnable_warps, MOST_WARPS));
}

static fiber *make_running(thread_state *thread) {
    running = thread;
    threadIdx = thread->index;
    return &thread->fiber;
}

static char *stack_end(const emulated_block *block, const thread_state *thread) {
    return (char *)block->stacks.start + (thread - block->threads + 1) * STACK_BYTES;
}

// ---- Passing the turn ----

typedef enum successor {
    SAME_WARP,
    ANY_WARP,
    ANY_BLOCK
} successor;

static void pass_turn(successor wanted) {
    emulated_block *block = running_block;
    thread_state *self = running;
    int warp = (int)(self->warp - block->warps);
    // There are too many stacks for a guard page each.
    if ((char *)__builtin_frame_address(0) < stack_end(block, self) - STACK_BYTES / 2)
        emulated_fail("the thread has used half of its stack of %zu bytes", STACK_BYTES);
    if (!self->warp->runnable) {
        block->runnable_warps &= ~bit(warp);
        wanted = wanted == SAME_WARP ? ANY_WARP : wanted;
    }
    if (wanted == ANY_WARP && (!block->runnable_warps || one_in(block, OTHER_BLOCK_ODDS)))
        wanted = ANY_BLOCK;
    const fiber *next =
        wanted == ANY_BLOCK
            ? &block->host
            : make_running(wanted == SAME_WARP ? draw_lane(block, warp) : draw_thread(block));
    if (next != &self->fiber)
        fiber_switch(&self->fiber, next);
    if (block->is_reporting) {
        emulated_print_backtrace();
        fiber_switch(&self->fiber, &block->host);
    }
}

static void wait_in(int state) {
    thread_state *self = running;
    self->state = state;
    self->warp->runnable &= ~bit(self->lane);
    pass_turn(SAME_WARP);
    self->state = RUNNABLE;
}

void emulated_sleep(void) {
    running->patience = PATIENCE;
    running->warp->polling |= bit(running->lane);
    wait_in(RUNNABLE);
}

static void spend_patience(int cost) {
    running->patience -= cost;
    if (running->patience <= 0)
        emulated_sleep();
    else if (one_in(running_block, OTHER_WARP_ODDS * 32))
        pass_turn(ANY_WARP);
}

void emulated_poll(void) {
    spend_patience(POLL_COST);
}

void emulated_atomic(void) {
    spend_patience(ATOMIC_COST);
}

// Whoever waits for the flag then gets a chance to find that it came too early.
void emulated_signal(void) {
    if (one_in(running_block, OTHER_BLOCK_AFTER_SIGNAL_ODDS))
        pass_turn(ANY_BLOCK);
}

// ---- Collectives ----

int emulated_barrier(emulated_collective kind, bool vote) {
    emulated_block *block = running_block;
    running->patience = PATIENCE;
    if (!block->arrived)
        block->kind = kind;
    block->arrived += block->kind == kind;
    block->votes += vote;
    if (block->arrived < block->thread_count) {
        wait_in(kind);
        return block->result;
    }
    block->result = block->votes;
    block->arrived = block->votes = 0;
    block->has_worked = true;
    for (int warp = 0; warp < block->warp_count; warp++)
        block->warps[warp].runnable = block->warps[warp].members;
    block->runnable_warps = bit(block->warp_count) - 1;
    pass_turn(ANY_WARP);
    return block->result;
}

static uint64_t reduce(emulated_collective kind, const uint64_t *values, int lanes) {
    uint64_t result = values[0];
#define FOLD(expression)                                                                           \
    for (int lane = 1; lane < lanes; lane++)                                                       \
        result = (expression);                                                                     \
    return result
    switch (kind) {
    case EMULATED_BALLOT:
        FOLD(result | values[lane] << lane);
    case EMULATED_REDUCE_ADD:
        FOLD(result + values[lane]);
    case EMULATED_REDUCE_MIN:
        FOLD((int64_t)values[lane] < (int64_t)result ? values[lane] : result);
    case EMULATED_REDUCE_MAX:
        FOLD((int64_t)values[lane] > (int64_t)result ? values[lane] : result);
    case EMULATED_REDUCE_AND:
        FOLD(result & values[lane]);
    case EMULATED_REDUCE_OR:
        FOLD(result | values[lane]);
    default:
        return 0;
    }
#undef FOLD
}

uint64_t emulated_warp_collective(emulated_collective kind, uint64_t mask, uint64_t value,
                                  int operand) {
    emulated_block *block = running_block;
    warp_state *warp = running->warp;
    int lane = running->lane, lanes = block->lanes;
    uint64_t all = UINT64_MAX >> (MOST_LANES - lanes), *values = warp->values[warp->parity];
    if ((mask & all) != all || warp->members != all)
        emulated_fail("a collective is for lanes %#llx, not for all %d of a warp",
                      (unsigned long long)(mask & warp->members), lanes);
    values[lane] = value;
    if (!warp->arrived)
        warp->kind = kind;
    warp->arrived |= warp->kind == kind ? bit(lane) : 0;
    if (warp->arrived != all) {
        wait_in(kind);
    } else {
        warp->result = reduce(kind, values, lanes);
        warp->arrived = 0;
        warp->parity ^= 1;
        warp->runnable = all;
        pass_turn(one_in(block, OTHER_WARP_ODDS) ? ANY_WARP : SAME_WARP);
    }

    uint64_t alike = 0;
    switch (kind) {
    case EMULATED_SHUFFLE:
        return values[operand & (lanes - 1)];
    case EMULATED_SHUFFLE_UP:
        return (unsigned)operand <= (unsigned)lane ? values[lane - operand] : value;
    case EMULATED_SHUFFLE_DOWN:
        return (unsigned)operand < (unsigned)(lanes - lane) ? values[lane + operand] : value;
    case EMULATED_SHUFFLE_XOR:
        return values[(lane ^ operand) & (lanes - 1)];
    case EMULATED_MATCH:
        for (int other = 0; other < lanes; other++)
            alike |= (uint64_t)(values[other] == value) << other;
        return alike;
    default:
        return warp->result;
    }
}

// ---- Failures ----

void emulated_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "emulator: in thread %u of block %u, ", threadIdx.x, blockIdx.x);
    vfprintf(stderr, format, arguments); // NOLINT(clang-analyzer-valist.Uninitialized)
    va_end(arguments);
    fputc('\n', stderr);
    emulated_print_backtrace();
    emulated_exit();
}

// No thread can go on. The first one in each state prints where it is.
static _Noreturn void report_stuck(emulated_block *block) {
    fprintf(stderr,
            "emulator: not all threads that are due reach a barrier or a warp's collective,"
            " in block %u of %u\n",
            blockIdx.x, gridDim.x);
    block->is_reporting = true;
    for (int state = 0; state < STATES; state++) {
        int count = 0, first = 0;
        for (int at = block->thread_count - 1; at >= 0; at--)
            if (block->threads[at].state == state)
                count++, first = at;
        if (!count)
            continue;
        fprintf(stderr, "  %d of %d threads %s; the first is lane %d of warp %d\n", count,
                block->thread_count, state_names[state], first % block->lanes,
                first / block->lanes);
        if (state != ENDED)
            fiber_switch(&block->host, make_running(&block->threads[first]));
    }
    emulated_exit();
}

// ---- A block's life ----

emulated_block *emulated_block_create(void) {
    emulated_block *block = emulated_allocate(sizeof *block);
    size_t bytes = EMULATED_MOST_THREADS * STACK_BYTES;
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        emulated_give_up("there is no memory for a block's stacks");
    (void)madvise(start, bytes, MADV_NOHUGEPAGE);
    block->stacks = (fiber_stacks){start, bytes};
    fiber_adopt(&block->host, &block->host_stack);
    return block;
}

static void run_thread(void) {
    emulated_block *block = running_block;
    block->grid->signature->call(block->grid->kernel, block->arguments);
    block->ended++;
    block->has_worked = true;
    wait_in(ENDED);
}

static emulated_index index_in(emulated_index size, uint64_t number) {
    if (size.y == 1 && size.z == 1)
        return (emulated_index){(unsigned)number, 0, 0};
    return (emulated_index){(unsigned)(number % size.x), (unsigned)(number / size.x % size.y),
                            (unsigned)(number / size.x / size.y)};
}

void emulated_block_start(emulated_block *block, const emulated_grid *grid,
                          const void *const *arguments, uint64_t number, uint64_t seed) {
    block->grid = grid;
    block->arguments = arguments;
    block->index = index_in(grid->blocks, number);
    block->random = seed;
    block->lanes = grid->signature->lanes;
    block->thread_count = (int)(grid->threads.x * grid->threads.y * grid->threads.z);
    block->warp_count = (block->thread_count + block->lanes - 1) / block->lanes;
    block->ended = 0;
    block->runnable_warps = bit(block->warp_count) - 1;
    // Of the exact size, so that the sanitizer sees an overrun.
    if (posix_memalign(&block->dynamic_shared, SHARED_ALIGNMENT, grid->shared_bytes) != 0)
        emulated_give_up("there is no memory for a block's shared memory");
    memset(block->dynamic_shared, JUNK, grid->shared_bytes);

    int at = 0;
    for (warp_state *warp = block->warps; at < block->thread_count; warp++) {
        warp->members = 0;
        for (int lane = 0; lane < block->lanes && at < block->thread_count; lane++, at++) {
            thread_state *thread = &block->threads[at];
            *thread = (thread_state){.warp = warp,
                                     .index = index_in(grid->threads, (uint64_t)at),
                                     .lane = lane,
                                     .state = RUNNABLE,
                                     .patience = PATIENCE};
            fiber_prepare(&thread->fiber, &block->stacks, stack_end(block, thread), run_thread);
            warp->members |= bit(lane);
        }
        warp->runnable = warp->members;
    }
}

emulated_turn emulated_block_run(emulated_block *block) {
    running_block = block;
    blockIdx = block->index, blockDim = block->grid->threads, gridDim = block->grid->blocks;
    emulated_dynamic_shared = block->dynamic_shared;
    block->has_worked = false;
    for (int at = 0; at < block->warp_count; at++) {
        warp_state *warp = &block->warps[at];
        warp->runnable |= warp->polling;
        warp->polling = 0;
        block->runnable_warps |= warp->runnable ? bit(at) : 0;
    }
    if (!block->runnable_warps)
        report_stuck(block);

    fiber_switch(&block->host, make_running(draw_thread(block)));

    if (block->ended == block->thread_count) {
        free(block->dynamic_shared);
        return EMULATED_ENDED;
    }
    bool polls = false;
    for (int at = 0; at < block->warp_count; at++)
        polls |= block->warps[at].polling != 0;
    return polls && !block->has_worked ? EMULATED_WAITED : EMULATED_WORKED;
}
