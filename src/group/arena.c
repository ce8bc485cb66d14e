// The arena's allocator. Its books are in host memory, since the arena may be on a GPU.
#include "group/parts.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct block {
    int64_t start, end;
} block;

struct epf_arena {
    pthread_mutex_t lock;
    char *base;
    int64_t bytes;
    block *blocks; // those in use, by address
    size_t count, room;
    block exposed_span; // covers the zero-copy buffers of all steps not known to have ended
};

epf_status epf_arena_create(char *base, int64_t bytes, epf_arena **arena) {
    *arena = malloc(sizeof **arena);
    if (!*arena)
        return epf_system_failure("allocating the arena's books");
    **arena = (epf_arena){.base = base, .bytes = bytes};
    pthread_mutex_init(&(*arena)->lock, NULL);
    return EPF_OK;
}

void epf_arena_destroy(epf_arena *arena) {
    if (!arena)
        return;
    pthread_mutex_destroy(&arena->lock);
    free(arena->blocks);
    free(arena);
}

epf_status epf_arena_copy(epf_arena *arena, const epf_device *device, char *to) {
    epf_status status = EPF_OK;
    pthread_mutex_lock(&arena->lock);
    for (size_t at = 0; status == EPF_OK && at < arena->count; at++) {
        block used = arena->blocks[at];
        status = epf_device_copy(device, to + used.start, arena->base + used.start,
                                 (size_t)(used.end - used.start));
    }
    pthread_mutex_unlock(&arena->lock);
    return status;
}

// `at` may be the count of blocks, which gives the gap after the last.
static block gap_before(const epf_arena *arena, size_t at) {
    return (block){at ? arena->blocks[at - 1].end : 0,
                   at < arena->count ? arena->blocks[at].start : arena->bytes};
}

void epf_arena_note_exposed(epf_group *group, int64_t start, int64_t bytes) {
    // A broken group's steps send no zero-copy descriptors.
    if (epf_group_is_broken(group))
        return;
    epf_arena *arena = group->arena;
    block exposed = {start / EPF_ARENA_ALIGNMENT * EPF_ARENA_ALIGNMENT,
                     epf_round_up(start + bytes, EPF_ARENA_ALIGNMENT)};
    pthread_mutex_lock(&arena->lock);
    block known = arena->exposed_span.end ? arena->exposed_span : exposed;
    arena->exposed_span =
        (block){epf_min(known.start, exposed.start), epf_max(known.end, exposed.end)};
    pthread_mutex_unlock(&arena->lock);
}

void epf_arena_forget_exposed(epf_group *group) {
    pthread_mutex_lock(&group->arena->lock);
    group->arena->exposed_span = (block){0};
    pthread_mutex_unlock(&group->arena->lock);
}

// The smallest gap outside `held` that fits, which keeps the large ones for the large buffers of
// later steps.
static epf_status find_gap(const epf_arena *arena, block held, size_t bytes, size_t *place,
                           int64_t *start) {
    int64_t best = INT64_MAX, largest = 0, unused = 0;
    for (size_t at = 0; at <= arena->count; at++) {
        block gap = gap_before(arena, at);
        const block pieces[] = {{gap.start, epf_min(gap.end, held.start)},
                                {epf_max(gap.start, held.end), gap.end}};
        for (const block *piece = pieces; piece < pieces + EPF_COUNT_OF(pieces); piece++) {
            int64_t length = epf_max(piece->end - piece->start, 0);
            unused += length;
            largest = epf_max(largest, length);
            if ((size_t)length >= bytes && length < best) {
                best = length;
                *place = at;
                *start = piece->start;
            }
        }
    }
    if (best != INT64_MAX)
        return EPF_OK;
    return EPF_FAIL(EPF_ERROR_MEMORY,
                    "the arena has no room for %zu bytes: %" PRId64 " of its %" PRId64
                    " are free, %" PRId64 " in one piece; %s",
                    bytes, unused, arena->bytes, largest,
                    held.end ? "what a late peer may still reach is held until a reset or mask"
                             : "free some, or raise arena_bytes");
}

static epf_status take(epf_arena *arena, bool broken, size_t bytes, void **memory) {
    size_t at = 0;
    int64_t start = 0;
    EPF_TRY(find_gap(arena, broken ? arena->exposed_span : (block){0}, bytes, &at, &start));
    if (arena->count == arena->room) {
        size_t room = 2 * arena->room + 16;
        block *blocks = realloc(arena->blocks, room * sizeof *blocks);
        if (!blocks)
            return epf_system_failure("growing the arena's books");
        arena->blocks = blocks;
        arena->room = room;
    }
    memmove(arena->blocks + at + 1, arena->blocks + at, (arena->count++ - at) * sizeof(block));
    arena->blocks[at] = (block){start, start + epf_round_up((int64_t)bytes, EPF_ARENA_ALIGNMENT)};
    *memory = arena->base + start;
    return EPF_OK;
}

static epf_status give_back(epf_arena *arena, const char *memory) {
    size_t at = 0;
    while (at < arena->count && arena->base + arena->blocks[at].start != memory)
        at++;
    EPF_REQUIRE(at < arena->count,
                "memory is %p, which this group's epf_group_alloc did not give, or which was "
                "freed already",
                (const void *)memory);
    memmove(arena->blocks + at, arena->blocks + at + 1, (--arena->count - at) * sizeof(block));
    return EPF_OK;
}

epf_status epf_group_alloc(epf_group *group, size_t bytes, void **memory) {
    EPF_REQUIRE(memory, "memory is NULL");
    *memory = NULL;
    EPF_REQUIRE(group, "group is NULL");
    if (bytes == 0)
        return EPF_OK;
    pthread_mutex_lock(&group->arena->lock);
    epf_status status = take(group->arena, epf_group_is_broken(group), bytes, memory);
    pthread_mutex_unlock(&group->arena->lock);
    return status;
}

epf_status epf_group_free(epf_group *group, void *memory) {
    EPF_REQUIRE(group, "group is NULL");
    if (!memory)
        return EPF_OK;
    pthread_mutex_lock(&group->arena->lock);
    epf_status status = give_back(group->arena, memory);
    pthread_mutex_unlock(&group->arena->lock);
    return status;
}
