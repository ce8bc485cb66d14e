// Putting a send batch together, and handing it to the transport.
#include "exchange/host_staged/network.h"

epf_status epf_run_stage(const epf_step *step, epf_stage_args *args, epf_stage stage, int64_t items,
                         epf_stream stream) {
    args->stage = stage;
    return step->network->backend->run(step, args, items, stream);
}

bool epf_has_async_error(const epf_network *network) {
    return __atomic_load_n(&network->mirror->async_error.cause, __ATOMIC_ACQUIRE) != EPF_ASYNC_NONE;
}

bool epf_must_pad(const epf_network *network, epf_stream stream) {
    bool capturing = false;
    if (EPF_IS_GPU(network->group->device.backend))
        (void)epf_gpu_is_capturing(stream, &capturing);
    return network->group->pads_messages || capturing;
}

epf_status epf_fetch(const epf_network *network, void *to, const void *from, size_t bytes,
                     epf_stream stream) {
    const epf_device *device = &network->group->device;
    return EPF_IS_GPU(device->backend) ? epf_gpu_copy(to, from, bytes, stream)
                                       : epf_device_copy(device, to, from, bytes);
}

void epf_batch_add_send(epf_network *network, epf_stage_args *args, int peer, char *data,
                        int64_t bytes) {
    if (bytes > 0)
        network->sends[network->batch.send_count++] =
            (epf_message){.peer = peer, .data = data, .bytes = bytes};
    args->sent_bytes += (uint64_t)bytes;
}

void epf_batch_add_receive(epf_network *network, int peer, char *data, int64_t bytes) {
    if (bytes > 0)
        network->receives[network->batch.receive_count++] =
            (epf_message){.peer = peer, .data = data, .bytes = bytes};
}

// Whatever failed, this rank is no longer in step with its peers.
static epf_status give_up_on_failure(epf_network *network, epf_status status) {
    if (status != EPF_OK && !epf_has_async_error(network))
        __atomic_store_n(&network->mirror->async_error.cause, EPF_ASYNC_ABORTED, __ATOMIC_RELEASE);
    return status;
}

epf_status epf_batch_start(epf_network *network, epf_stream stream) {
    epf_send_batch batch = network->batch;
    network->batch = (epf_send_batch){0};
    if (epf_has_async_error(network) || batch.send_count + batch.receive_count == 0)
        return EPF_OK;
    batch.sends = network->sends;
    batch.receives = network->receives;
    EPF_TRY(give_up_on_failure(network, network->ops->start(network->state, &batch, stream)));
    network->under_way = true;
    return EPF_OK;
}

epf_status epf_batch_finish(epf_network *network, epf_stream stream) {
    if (!network->under_way)
        return EPF_OK;
    network->under_way = false;
    return give_up_on_failure(network, network->ops->finish(network->state, stream));
}

epf_status epf_batch_check(const epf_step *step, epf_stage_args *args, epf_stream stream) {
    EPF_TRY(epf_batch_finish(step->network, stream));
    EPF_TRY(epf_run_stage(step, args, EPF_STAGE_CHECK, 1, stream));
    args->sent_rows = args->sent_bytes = 0;
    return EPF_OK;
}
