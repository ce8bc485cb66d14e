// The background thread: its start and its end.
#include "balance/migrate/channel.h"
#include "core/arrays.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

static bool has_work(const epf_rebalancer *self, int64_t unused) {
    (void)unused;
    const epf_requests *requests = &self->requests;
    return !requests->stopping &&
           (epf_sweep_is_due(self) || requests->installs_asked > requests->installs_ended);
}

static void note_error(epf_rebalancer *self, epf_status status) {
    pthread_mutex_lock(&self->lock);
    if (status != EPF_OK && status != EPF_ERROR_ABORTED && self->error == EPF_OK) {
        self->error = status;
        snprintf(self->error_text, sizeof self->error_text, "%s", epf_last_error());
    }
    pthread_mutex_unlock(&self->lock);
}

static void *work(void *argument) {
    epf_rebalancer *self = argument;
    epf_device_scope scope;
    // The thread never leaves, since that would make CUDA start on its default device.
    epf_status entered = epf_device_enter_relaxed(&self->device, &scope);
    note_error(self, entered);
    self->fatal = entered != EPF_OK;
    while (!self->fatal && epf_sleep_until(self, has_work, 0) == EPF_OK)
        note_error(self, epf_sweep(self));
    epf_set_flag(self, &self->state.running, false);
    return NULL;
}

// The application's signals are not this thread's to take.
static epf_status spawn(epf_rebalancer *self) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    epf_set_flag(self, &self->state.running, true);
    errno = pthread_create(&self->thread, NULL, work, self);
    self->started = errno == 0;
    epf_status status = self->started ? EPF_OK : epf_system_failure("starting a thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (self->started)
        (void)pthread_setname_np(self->thread, "epflow-balance");
    else
        epf_set_flag(self, &self->state.running, false);
    return status;
}

static epf_status require_background_source(const epf_rebalancer *self) {
    if (!self->channel || self->channel->overlaps_steps)
        return EPF_OK;
    for (int32_t at = 0; at < self->tensors.layer_starts[self->layers]; at++)
        EPF_REQUIRE(self->tensors.tensors[at].host,
                    "a tensor of layer %d has no host copy; weights cross a network only in a "
                    "commit, so in the background they must come from the host",
                    self->tensors.tensors[at].layer);
    return EPF_OK;
}

epf_status epf_rebalancer_start(epf_rebalancer *rebalancer, const epf_expert_tensor *tensors,
                                int32_t count) {
    EPF_REQUIRE(rebalancer, "rebalancer is NULL");
    EPF_REQUIRE(!rebalancer->started, "the rebalancer is started already");
    epf_status status = epf_read_tensors(rebalancer, tensors, count, false, &rebalancer->tensors);
    if (status == EPF_OK)
        status = require_background_source(rebalancer);
    if (status == EPF_OK)
        status = spawn(rebalancer);
    if (status != EPF_OK)
        epf_free_tensors(&rebalancer->tensors);
    return status;
}

void epf_end_thread(epf_rebalancer *self) {
    if (!self->started || epf_balancer_is_inherited(self->balancer))
        return;
    epf_set_flag(self, &self->requests.stopping, true);
    pthread_join(self->thread, NULL);
    epf_set_flag(self, &self->requests.stopping, false);
    self->started = false;
    epf_free_tensors(&self->tensors);
}

// Ranks' threads stop at different messages, so the numbering starts again.
static epf_status reset_control_plane(epf_rebalancer *self) {
    epf_control_shared *shared = self->plane.shared;
    uint64_t *numbers[] = {&shared->posted, &shared->delivered, &shared->switched,
                           &shared->acknowledged};
    for (size_t at = 0; at < EPF_COUNT_OF(numbers); at++)
        epf_control_release(numbers[at], 0);
    epf_control_state cleared = {.reported_steps = shared->reported_steps, .report.present = 1};
    return epf_device_copy_pageable(&self->device, EPF_TO_DEVICE, self->plane.state, &cleared,
                                    sizeof cleared);
}

epf_status epf_rebalancer_stop(epf_rebalancer *rebalancer, epf_stream stream) {
    EPF_REQUIRE(rebalancer, "rebalancer is NULL");
    const epf_device *device = &rebalancer->device;
    epf_device_scope scope;
    EPF_TRY(epf_device_enter_relaxed(device, &scope));
    // With no step left to run, the thread sees how its last vote ended.
    epf_status status = epf_device_wait(device, stream, "epf_rebalancer_stop");
    if (status == EPF_OK) {
        epf_end_thread(rebalancer);
        status = reset_control_plane(rebalancer);
    }
    return epf_device_leave(&scope, status);
}

epf_status epf_rebalancer_end_step(epf_rebalancer *rebalancer, const int32_t *reports,
                                   epf_stream stream) {
    EPF_REQUIRE(rebalancer, "rebalancer is NULL");
    EPF_TRY(epf_check_alignment("reports", reports, EPF_INT32));
    epf_control_plane plane = rebalancer->plane;
    plane.reports = (const epf_step_report *)reports;
    if (EPF_IS_GPU(rebalancer->device.backend)) {
        epf_device_scope scope;
        EPF_TRY(epf_device_enter(&rebalancer->device, &scope));
        return epf_device_leave(
            &scope, epf_control_end_step_cuda(&plane, &rebalancer->balancer->memory, stream));
    }
    const epf_balancer_control *control = plane.balancer;
    epf_control_view view = epf_control_look(&plane);
    if (epf_control_has_work(view, epf_control_acquire(&plane.shared->posted)))
        epf_control_pass_messages(&plane, view, 0, 1);
    epf_control_publish_steps(&plane, view, control->step + 1,
                              control->counted_steps + !control->paused);
    return epf_balancer_end_step(rebalancer->balancer, NULL, stream);
}
