#include "core/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

// A `size` beyond this is an uninitialised field, not a struct from the future.
#define LARGEST_STRUCT 4096
#define MOST_LISTED_RANKS 20

static _Thread_local char message[EPF_MESSAGE_BYTES];

void epf_set_message(const char *format, ...) {
    char text[EPF_MESSAGE_BYTES] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments); // NOLINT(clang-analyzer-valist.Uninitialized)
    va_end(arguments);
    memcpy(message, text, sizeof text);
}

const char *epf_version(void) {
    return EPF_VERSION_TEXT;
}

const char *epf_last_error(void) {
    return message;
}

const char *epf_status_name(epf_status status) {
    static const char *const names[] = {
        [EPF_OK] = "ok",
        [EPF_ERROR_ARGUMENT] = "bad argument",
        [EPF_ERROR_UNAVAILABLE] = "unavailable",
        [EPF_ERROR_MEMORY] = "out of memory",
        [EPF_ERROR_SYSTEM] = "system error",
        [EPF_ERROR_TIMEOUT] = "timed out",
        [EPF_ERROR_ABORTED] = "aborted",
        [EPF_ERROR_MISMATCH] = "ranks disagree",
        [EPF_ERROR_PEER] = "a peer failed",
        [EPF_ERROR_CAPACITY] = "output too small",
        [EPF_ERROR_EXPERT_ID] = "expert id out of range",
    };
    return (size_t)status < EPF_COUNT_OF(names) ? names[status] : "unknown status";
}

static epf_status leading_size(const void *theirs, const char *name, size_t *size) {
    EPF_REQUIRE(theirs, "%s is NULL", name);
    memcpy(size, theirs, sizeof *size);
    EPF_REQUIRE(*size > sizeof *size && *size <= LARGEST_STRUCT && *size % sizeof *size == 0,
                "%s.size is %zu; set it to the struct's sizeof", name, *size);
    return EPF_OK;
}

epf_status epf_read_struct(void *ours, size_t our_size, const void *theirs, const char *name) {
    size_t size = 0;
    memset(ours, 0, our_size);
    EPF_TRY(leading_size(theirs, name, &size));
    memcpy(ours, theirs, size < our_size ? size : our_size);
    memcpy(ours, &our_size, sizeof our_size);
    for (size_t at = our_size; at < size; at++)
        EPF_REQUIRE(((const char *)theirs)[at] == 0,
                    "%s sets a field at byte %zu, which epflow %s does not know", name, at,
                    epf_version());
    return EPF_OK;
}

epf_status epf_write_struct(void *theirs, const void *ours, size_t our_size, const char *name) {
    size_t size = 0;
    EPF_TRY(leading_size(theirs, name, &size));
    memset(theirs, 0, size);
    memcpy(theirs, ours, size < our_size ? size : our_size);
    memcpy(theirs, &size, sizeof size);
    return EPF_OK;
}

epf_rank_list epf_list_ranks(const bool *listed, int ranks) {
    epf_rank_list list;
    int count = 0;
    for (int rank = 0; rank < ranks; rank++)
        count += listed[rank];
    char *end = stpcpy(list.text, count == 0 ? "a rank" : count == 1 ? "rank" : "ranks");
    for (int rank = 0, shown = 0; rank < ranks && shown < MOST_LISTED_RANKS; rank++)
        if (listed[rank])
            end += sprintf(end, shown++ ? ", %d" : " %d", rank);
    if (count > MOST_LISTED_RANKS)
        sprintf(end, " and %d more", count - MOST_LISTED_RANKS);
    return list;
}
