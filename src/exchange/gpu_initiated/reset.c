// A reset clears the words that signals add to, and one that landed afterwards would pass for a
// later step's. No call of a network with strong signals promises that a signal has landed. So the
// ranks compare the sum of all that they have signalled with the sum of all those words.
#include "exchange/gpu_initiated/backend.h"
#include "group/parts.h"

#include <stdlib.h>

// Adds up a word of each entry that belongs to a rank of another node, less `initial`. The array is
// [rows][R], and `first` is the word of its first entry.
static epf_status add_words(const epf_group *group, const uint64_t *first, int rows,
                            size_t entry_bytes, uint64_t initial, uint64_t *sum) {
    size_t ranks = (size_t)group->comm.ranks, entries = (size_t)rows * ranks;
    size_t stride = entry_bytes / sizeof *first,
           bytes = (entries - 1) * entry_bytes + sizeof *first;
    uint64_t *words = malloc(bytes);
    if (!words)
        return epf_system_failure("allocating a copy of the signals");
    epf_status status = epf_device_copy(&group->device, words, first, bytes);
    for (size_t at = 0; status == EPF_OK && at < entries; at++)
        if (epf_is_internode(&group->network->map, (int)(at % ranks)))
            *sum += words[at * stride] - initial;
    free(words);
    return status;
}

// What this rank has signalled, less what has landed here. Both wrap around.
static epf_status count_balance(const epf_group *group, uint64_t *balance) {
    const epf_comm *comm = &group->comm;
    const epf_link *link = &group->network->link;
    const epf_progress *progress = epf_progress_of(comm, 0);
    uint64_t first_step = 0, sent = 0, landed = 0;
    EPF_TRY(epf_device_copy(&group->device, &first_step, &epf_own_state(comm)->first_step,
                            sizeof first_step));
    EPF_TRY(add_words(group, &link->peers->signalled, 1, sizeof *link->peers, 0, &sent));
    EPF_TRY(add_words(group, &progress->finished, 1, sizeof *progress, first_step - 1, &landed));
    EPF_TRY(add_words(group, &progress->refused, 1, sizeof *progress, 0, &landed));
    EPF_TRY(add_words(group, &epf_summary_of(comm, 0, 0)->flag, EPF_RING, sizeof(epf_summary), 0,
                      &landed));
    if (comm->window_bytes)
        EPF_TRY(
            add_words(group, link->arrived, 2 * EPF_MAX_CHANNELS, sizeof(uint64_t), 0, &landed));
    *balance = sent - landed;
    return EPF_OK;
}

static epf_status pause_for_signals(const epf_transport_ctx *ctx, int64_t *began) {
    epf_async_cause cause = ctx->pause(ctx, began);
    if (cause == EPF_ASYNC_ABORTED)
        return EPF_FAIL(EPF_ERROR_ABORTED, "the wait for the peers' signals was aborted");
    if (cause)
        return EPF_FAIL(EPF_ERROR_TIMEOUT,
                        "signals of earlier steps did not arrive within the deadline");
    return EPF_OK;
}

static epf_status await_signals(epf_bootstrap_session *session, const epf_group *group) {
    const uint64_t *balances = session->gathered;
    epf_status status = EPF_OK;
    for (int64_t began = 0;; status = pause_for_signals(&group->network->ctx, &began)) {
        uint64_t balance = 0, under_way = 0;
        if (status == EPF_OK)
            status = count_balance(group, &balance);
        EPF_TRY(epf_gather(session, status, &balance, sizeof balance));
        for (int rank = 0; rank < group->comm.ranks; rank++)
            under_way += balances[rank];
        if (under_way == 0)
            return EPF_OK;
    }
}

epf_status epf_link_reset(epf_bootstrap_session *session, epf_group *group) {
    epf_network *network = group->network;
    // The rank's work has been cut short, and the transport's own waits must not be.
    __atomic_store_n(&group->monitor->aborted, 0, __ATOMIC_RELAXED);
    EPF_TRY(epf_network_reset(session, network));
    if (!network->link.traits.strong_signals)
        return EPF_OK;
    network->ctx.session = session;
    epf_status status = await_signals(session, group);
    network->ctx.session = NULL;
    return status;
}
