// Putting a shipment together, and handing it to the transport.
#include "exchange/host_staged/network.h"

epf_status epf_run_stage(const epf_step *step, epf_job *job, epf_stage stage, int64_t items,
                         epf_stream stream) {
    job->stage = stage;
    return step->network->backend->run(step, job, items, stream);
}

bool epf_is_alarmed(const epf_network *network) {
    return __atomic_load_n(&network->desk->alarm.cause, __ATOMIC_ACQUIRE) != EPF_ALARM_NONE;
}

bool epf_must_pad(const epf_network *network, epf_stream stream) {
    return network->group->pads_messages || network->backend->is_capturing(stream);
}

epf_message *epf_ship_out(epf_network *network, epf_job *job, int peer, char *data, int64_t bytes) {
    epf_message *message = &network->sends[network->shipment.send_count];
    *message = (epf_message){.peer = peer, .data = data, .bytes = bytes};
    network->shipment.send_count += bytes > 0;
    job->shipped_bytes += (uint64_t)bytes;
    return message;
}

void epf_ship_in(epf_network *network, int peer, char *data, int64_t bytes) {
    if (bytes > 0)
        network->receives[network->shipment.receive_count++] =
            (epf_message){.peer = peer, .data = data, .bytes = bytes};
}

// Whatever failed, this rank is no longer in step with its peers.
static epf_status give_up_on_failure(epf_network *network, epf_status status) {
    if (status != EPF_OK && !epf_is_alarmed(network))
        __atomic_store_n(&network->desk->alarm.cause, EPF_ALARM_ABORTED, __ATOMIC_RELEASE);
    return status;
}

epf_status epf_ship_start(epf_network *network, epf_stream stream) {
    epf_shipment shipment = network->shipment;
    network->shipment = (epf_shipment){0};
    if (epf_is_alarmed(network) || shipment.send_count + shipment.receive_count == 0)
        return EPF_OK;
    shipment.sends = network->sends;
    shipment.receives = network->receives;
    EPF_TRY(give_up_on_failure(network, network->ops->start(network->state, &shipment, stream)));
    network->under_way = true;
    return EPF_OK;
}

epf_status epf_ship_finish(epf_network *network, epf_stream stream) {
    if (!network->under_way)
        return EPF_OK;
    network->under_way = false;
    return give_up_on_failure(network, network->ops->finish(network->state, stream));
}

epf_status epf_ship_check(const epf_step *step, epf_job *job, epf_stream stream) {
    EPF_TRY(epf_ship_finish(step->network, stream));
    EPF_TRY(epf_run_stage(step, job, EPF_STAGE_CHECK, 1, stream));
    job->shipped_rows = job->shipped_bytes = 0;
    return EPF_OK;
}
