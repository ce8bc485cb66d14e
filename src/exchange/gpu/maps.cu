// Reading a routing ahead of its step: turning a dense map into lists, and counting choices.
#include "exchange/gpu/choices.cuh"
#include "exchange/gpu/launch.h"

// Lane k gets the k-th id that is set in the token's row of the map, or -1.
EPF_DEVICE int chosen_in_map(const epf_step *step, const epf_routing *routing, int token) {
    constexpr int IN_FLIGHT = 8;
    const uint8_t *row = routing->map + token * routing->map_stride;
    int columns = step->comm.experts + step->comm.identity_experts;
    int found = 0, id = EPF_NO_EXPERT;
    for (int first = 0; first < columns; first += IN_FLIGHT * WARP) {
        uint8_t marks[IN_FLIGHT];
#pragma unroll
        for (int at = 0; at < IN_FLIGHT; at++) {
            int column = first + at * WARP + lane_id();
            marks[at] = column < columns ? row[column] : 0;
        }
#pragma unroll
        for (int at = 0; at < IN_FLIGHT; at++)
            for (lane_mask set = warp_ballot(marks[at]); set; set &= set - 1)
                if (found++ == lane_id())
                    id = first + at * WARP + lowest_lane(set);
    }
    if (found > step->route.topk && lane_id() == 0)
        report_fault(&step->comm, coming_step(step), EPF_FAULT_TOO_MANY_CHOSEN, step->comm.rank,
                     found, token);
    return lane_id() < step->route.topk ? id : EPF_NO_EXPERT;
}

EPF_KERNEL list_map(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_routing routing) {
    const epf_route *route = &step.route;
    for (int64_t token = grid_warp(); token < route->tokens; token += grid_warps()) {
        int id = chosen_in_map(&step, &routing, (int)token);
        if (lane_id() >= route->topk)
            continue;
        float weight = id >= 0;
        if (id >= 0 && routing.probabilities)
            weight = routing.probabilities[token * routing.probabilities_stride + id];
        route->listed_ids[token * route->topk + lane_id()] = id;
        route->listed_weights[token * route->topk + lane_id()] = weight;
    }
}

// Adds to the segment's histogram, which is zero before.
EPF_KERNEL count_choices(EPF_ARGUMENT epf_step step, EPF_ARGUMENT epf_routing routing) {
    const epf_comm *comm = &step.comm;
    int32_t *histogram = (int32_t *)dynamic_shared();
    int tokens = step.route.tokens;
    int width = routing.map ? WARP : step.route.topk;
    lane_map map = map_lanes(width);
    clear_histogram(comm, histogram);
    __syncthreads();
    for (int64_t first = grid_warp() * map.warp_tokens; first < tokens;
         first += grid_warps() * map.warp_tokens) {
        int token = lane_token(map, (int)first, 0, tokens);
        int id = routing.map
                     ? chosen_in_map(&step, &routing, token)
                     : checked_id(&step, &routing,
                                  load_choice(&routing, token, map.column, tokens).id, token);
        count_choice(comm, map, width, id, histogram);
    }
    __syncthreads();
    FOR_THREADS (cell, histogram_bins(comm))
        atomicAdd(epf_histogram_of(comm) + cell, histogram[cell]);
}

EPF_KERNEL clear_counts(EPF_ARGUMENT epf_step step) {
    clear_histogram(&step.comm, epf_histogram_of(&step.comm));
}

static const void *const kernels[] = {(const void *)list_map, (const void *)count_choices,
                                      (const void *)clear_counts};
const epf_kernel_list epf_map_kernels = EPF_KERNEL_LIST(kernels);

epf_status epf_cuda_list_map(const epf_step *step, epf_routing *routing, epf_stream stream) {
    if (!routing->map)
        return EPF_OK;
    const void *arguments[] = {step, routing};
    EPF_TRY(epf_launch((const void *)list_map, step, step->route.tokens, 0, arguments, stream));
    routing->ids = step->route.listed_ids;
    routing->ids_dtype = EPF_INT32;
    routing->weights = step->route.listed_weights;
    routing->ids_stride = routing->weights_stride = step->route.topk;
    return EPF_OK;
}

epf_status epf_cuda_count_choices(const epf_step *step, const epf_routing *routing,
                                  epf_stream stream) {
    const void *arguments[] = {step, routing};
    EPF_TRY(epf_launch((const void *)clear_counts, step, 1, 0, arguments, stream));
    return epf_launch((const void *)count_choices, step, epf_div_up(step->route.tokens, WARPS),
                      histogram_bytes(&step->comm), arguments, stream);
}
