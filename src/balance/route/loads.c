// Reads the window and the decayed load, and sums them over ranks.
#include "balance/route/balancer.h"
#include "comm/bootstrap.h"
#include "comm/system.h"

#include <stdlib.h>
#include <string.h>

// Loads in one all-gather, which bounds its buffer.
#define CHUNK 4096

// What ranks tell each other first, so that none waits for a gather that another will not make.
typedef struct load_request {
    int32_t layers, experts;
    int32_t arrays; // a bit for each one asked for
} load_request;

static epf_status require_same_request(epf_bootstrap_session *session, epf_status status,
                                       load_request mine) {
    const load_request *all = session->gathered;
    EPF_TRY(epf_gather(session, status, &mine, sizeof mine));
    for (int rank = 0; rank < session->bootstrap.ranks; rank++)
        if (memcmp(&all[rank], &mine, sizeof mine) != 0)
            return EPF_FAIL(EPF_ERROR_MISMATCH,
                            "rank %d differs in its layers (%d), its experts (%d) or the loads "
                            "that it asks for; all ranks must agree",
                            rank, all[rank].layers, all[rank].experts);
    return EPF_OK;
}

static epf_status sum_over_ranks(epf_bootstrap_session *session, double *loads, size_t count,
                                 double *all) {
    for (size_t first = 0; loads && first < count; first += CHUNK) {
        size_t length = count - first < CHUNK ? count - first : CHUNK;
        EPF_TRY(epf_allgather(session, loads + first, all, length * sizeof *loads));
        memcpy(loads + first, all, length * sizeof *loads);
        for (size_t rank = 1; rank < (size_t)session->bootstrap.ranks; rank++)
            for (size_t at = 0; at < length; at++)
                loads[first + at] += all[rank * length + at];
    }
    return EPF_OK;
}

static epf_status read_own(epf_balancer *balancer, const epf_balancer_loads *loads, size_t count) {
    const epf_balancer_memory *memory = &balancer->memory;
    epf_status status = EPF_OK;
    pthread_mutex_lock(&balancer->lock);
    if (loads->window)
        status =
            epf_balancer_copy(balancer, EPF_TO_HOST, loads->window, memory->window_loads, count);
    if (loads->decayed && status == EPF_OK)
        status =
            epf_balancer_copy(balancer, EPF_TO_HOST, loads->decayed, memory->decayed_loads, count);
    pthread_mutex_unlock(&balancer->lock);
    return status;
}

epf_status epf_balancer_get_loads(epf_balancer *balancer, const epf_balancer_loads *loads) {
    EPF_REQUIRE(balancer, "balancer is NULL");
    const epf_balancer_config *config = &balancer->config;
    epf_balancer_loads ours;
    EPF_TRY(epf_read_struct(&ours, sizeof ours, loads, "epf_balancer_loads"));
    size_t count = (size_t)config->layers * (size_t)config->experts;
    if (!ours.bootstrap)
        return read_own(balancer, &ours, count);

    epf_bootstrap_session session;
    EPF_TRY(epf_session_open(&session, ours.bootstrap, "sum the loads"));
    double *all = malloc((size_t)session.bootstrap.ranks * CHUNK * sizeof *all);
    epf_status status = all ? read_own(balancer, &ours, count)
                            : epf_system_failure("allocating room for all ranks' loads");
    load_request mine = {config->layers, config->experts,
                         (ours.window ? 1 : 0) | (ours.decayed ? 2 : 0)};
    status = require_same_request(&session, status, mine);
    if (status == EPF_OK && all)
        status = sum_over_ranks(&session, ours.window, count, all);
    if (status == EPF_OK && all)
        status = sum_over_ranks(&session, ours.decayed, count, all);
    free(all);
    epf_session_close(&session);
    return status;
}
