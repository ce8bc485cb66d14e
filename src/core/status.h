// Failing with a message, and reading the callers' size-led structs.
#ifndef EPF_CORE_STATUS_H
#define EPF_CORE_STATUS_H

#include "core/common.h"

#include <inttypes.h>

EPF_BEGIN_C

#define EPF_MESSAGE_BYTES 512

// Sets this thread's message. The arguments may refer to the current one.
__attribute__((format(printf, 1, 2), cold)) void epf_set_message(const char *format, ...);

// A macro, so that static analysis sees which status comes back.
#define EPF_FAIL(status, ...) (epf_set_message(__VA_ARGS__), (status))

#define EPF_TRY(call)                                                                              \
    do {                                                                                           \
        epf_status tried_status = (call);                                                          \
        if (tried_status != EPF_OK)                                                                \
            return tried_status;                                                                   \
    } while (0)

// The message names the bad value and the rule that it broke.
#define EPF_REQUIRE(condition, ...)                                                                \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return EPF_FAIL(EPF_ERROR_ARGUMENT, __VA_ARGS__);                                      \
    } while (0)

static inline epf_status epf_require_range(const char *name, int64_t value, int64_t least,
                                           int64_t most) {
    EPF_REQUIRE(value >= least && value <= most,
                "%s is %" PRId64 "; it must be from %" PRId64 " to %" PRId64, name, value, least,
                most);
    return EPF_OK;
}

// "rank 3", or "ranks 1, 4, 7"; a long list ends in "and 12 more".
typedef struct epf_rank_list {
    char text[160];
} epf_rank_list;

epf_rank_list epf_list_ranks(const bool *listed, int ranks);

// Copies a caller's size-led struct into `ours`. Fields that an older caller lacks become zero; a
// newer caller's extra fields must be zero, because ignoring them would change what it asked for.
epf_status epf_read_struct(void *ours, size_t our_size, const void *theirs, const char *name);

// Fills a caller's size-led struct from `ours`, as far as both reach, and keeps its `size`.
epf_status epf_write_struct(void *theirs, const void *ours, size_t our_size, const char *name);

EPF_END_C
#endif
