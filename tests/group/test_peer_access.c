// Access that a driver grants and that does not work, injected into host memory.
#include "comm/peer_memory.h"
#include "ranks.h"

#include <string.h>

#define RANKS 3

typedef enum fault {
    NO_FAULT,
    LOSES_WRITES,
    READS_ONES
} fault;

static _Thread_local fault own_fault;
static _Thread_local const epf_segment *own_segment;
static _Thread_local int words_copied;
static _Thread_local char own_device;
static epf_memory_kind doubtful;

static epf_status create(epf_segment *segment) {
    own_segment = segment;
    segment->name.opaque[0] = own_device;
    return epf_host_memory.create(segment);
}

static epf_status copy(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    return EPF_OK;
}

static bool is_own(const uint64_t *word) {
    return (uintptr_t)word - (uintptr_t)own_segment->base < own_segment->name.bytes;
}

static epf_status copy_words(const epf_word_copy *copies, int count) {
    for (const epf_word_copy *each = copies; each < copies + count; each++)
        if (own_fault != LOSES_WRITES || is_own(each->to))
            *each->to = own_fault == READS_ONES && !is_own(each->from) ? UINT64_MAX : *each->from;
    words_copied += count;
    return EPF_OK;
}

static epf_status count_replacement(void *context) {
    ++*(int *)context;
    return EPF_OK;
}

// `words` is NULL if creation is to succeed.
static void expect(rank_context *self, const int32_t *nodes, epf_status status, const char *words) {
    epf_bootstrap_session session;
    epf_peer_memory *memory = NULL;
    int replacements = 0;
    words_copied = 0;
    CHECK_OK(epf_session_open(&session, &self->bootstrap, "share memory"));
    CHECK_FAILS(epf_peer_memory_create(&session, &doubtful, nodes, 1, 0, &memory), status, words);
    if (status != EPF_OK) {
        CHECK_OK(epf_peer_memory_replace(&session, status, count_replacement, &replacements));
        CHECK(replacements == 1);
    }
    epf_peer_memory_destroy(memory);
    epf_session_close(&session);
}

static void try_each_fault(rank_context *self) {
    own_device = (char)self->rank;
    expect(self, NULL, EPF_OK, NULL);
    CHECK(words_copied == 2 * (RANKS - 1));

    own_fault = self->rank == 1 ? LOSES_WRITES : NO_FAULT;
    expect(self, NULL, self->rank == 1 ? EPF_ERROR_PEER : EPF_ERROR_UNAVAILABLE,
           "rank 1's write did not reach rank");
    expect(self, (int32_t[]){0, 1, 0}, EPF_OK, NULL);
    expect(self, (int32_t[]){0, 1, 1}, self->rank == 2 ? EPF_ERROR_UNAVAILABLE : EPF_ERROR_PEER,
           "rank 1's write did not reach rank 2's memory");

    own_fault = self->rank == 2 ? READS_ONES : NO_FAULT;
    expect(self, NULL, self->rank == 2 ? EPF_ERROR_UNAVAILABLE : EPF_ERROR_PEER,
           "rank 2's read gave a wrong value from rank 0's memory");
}

static void lost_writes_and_wrong_reads_are_found(void) {
    run_ranks_each_way(try_each_fault, RANKS);
}

static void share_a_device(rank_context *self) {
    expect(self, NULL, EPF_OK, NULL);
    CHECK(words_copied == 0);
}

static void threads_on_one_device_need_no_trial(void) {
    run_ranks((rank_run){.function = share_a_device, .ranks = RANKS});
}

static void lack_memory(rank_context *self) {
    epf_bootstrap_session session;
    int replacements = 0;
    epf_status failure = EPF_FAIL(self->rank ? EPF_ERROR_PEER : EPF_ERROR_MEMORY, "too large");
    CHECK_OK(epf_session_open(&session, &self->bootstrap, "share memory"));
    CHECK_FAILS(epf_peer_memory_replace(&session, failure, count_replacement, &replacements),
                failure, "too large");
    CHECK(replacements == 0);
    epf_session_close(&session);
}

static void other_failures_stand(void) {
    run_ranks((rank_run){.function = lack_memory, .ranks = RANKS});
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(lost_writes_and_wrong_reads_are_found),
                                      CASE(threads_on_one_device_need_no_trial),
                                      CASE(other_failures_stand)};
    doubtful = epf_host_memory;
    doubtful.create = create;
    doubtful.copy = copy;
    doubtful.copy_words = copy_words;
    become_ranks_if_asked(argc, argv);
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
