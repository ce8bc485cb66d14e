// Combine's arithmetic, as epf_sum describes it, and the rows that a token's output sums.
#ifndef EPF_EXCHANGE_GPU_SUMS_CUH
#define EPF_EXCHANGE_GPU_SUMS_CUH

#include "exchange/gpu/choices.cuh"
#include "exchange/gpu/recv_tokens.cuh"
#include "exchange/gpu/vectors.cuh"

struct __align__(16) summand {
    const char *row;
    float weight;
    int base; // in a list of many sums: -1, but in each one's last row where its result goes
};

// A warp sums one part of a row at a time: VECTORS vectors for each lane.
EPF_INLINE int parts_of_sum(const epf_sum *sum, unsigned vectors) {
    return (int)((sum->row_bytes + vectors * WARP_VECTOR - 1) / (vectors * WARP_VECTOR));
}

template <epf_dtype DTYPE, int VECTORS>
struct part_total {
    float values[VECTORS][VECTOR_ELEMENTS<DTYPE>];
};

template <epf_dtype DTYPE, int VECTORS>
EPF_DEVICE void start_total(part_total<DTYPE, VECTORS> *total, float start) {
#pragma unroll
    for (int at = 0; at < VECTORS * VECTOR_ELEMENTS<DTYPE>; at++)
        total->values[at / VECTOR_ELEMENTS<DTYPE>][at % VECTOR_ELEMENTS<DTYPE>] = start;
}

// `offset` is that of the lane's first vector.
template <bool ALIGNED, int VECTORS>
EPF_DEVICE void load_part(uint4 *loaded, const char *row, int offset, int row_bytes) {
#pragma unroll
    for (int at = 0; at < VECTORS; at++)
        loaded[at] = load_vector<ALIGNED, READ_LAST>(row, offset, at * WARP_VECTOR, row_bytes);
}

template <epf_dtype DTYPE, int VECTORS>
EPF_DEVICE void add_to_total(part_total<DTYPE, VECTORS> *total, float weight, const uint4 *loaded) {
#pragma unroll
    for (int at = 0; at < VECTORS; at++) {
        float values[VECTOR_ELEMENTS<DTYPE>];
        unpack<DTYPE>(loaded[at], values);
#pragma unroll
        for (int element = 0; element < VECTOR_ELEMENTS<DTYPE>; element++)
            total->values[at][element] = fmaf(weight, values[element], total->values[at][element]);
    }
}

template <bool ALIGNED, epf_dtype DTYPE, int VECTORS>
EPF_DEVICE void store_total(const part_total<DTYPE, VECTORS> *total, char *row, int offset,
                            int row_bytes) {
#pragma unroll
    for (int at = 0; at < VECTORS; at++)
        store_vector<ALIGNED>(row, offset, at * WARP_VECTOR, row_bytes,
                              pack<DTYPE>(total->values[at]));
}

// The weight of a by-token row: that of the `lanes`, summed in their order.
EPF_DEVICE float sum_of_weights(lane_mask lanes, float weight) {
    float total = 0.0f;
    FOR_SET_LANES (lane, lanes)
        total += warp_shuffle(weight, lane);
    return total;
}

// ---- At home, the token's source rank. A warp holds one token. ----

// Lane k gets the token's k-th choice, with the weight that the call gives it.
EPF_DEVICE epf_choice weighed_choice(const epf_route *route, const epf_sum *sum, int token) {
    epf_choice choice = stored_choice(route, token);
    if (sum->weights && lane_id() < route->topk)
        choice.weight = sum->weights[token * sum->weights_stride + lane_id()];
    return choice;
}

// Whether a row comes home for this choice.
EPF_DEVICE bool brings_row(const epf_comm *comm, const epf_sum *sum, epf_choice choice) {
    return sum->invariant ? (unsigned)choice.expert < (unsigned)comm->experts
                          : choice.first_on_rank;
}

// Where that row is, among the token's `slots` in a window.
EPF_DEVICE char *returned_row(const epf_sum *sum, epf_choice choice, char *slots) {
    return slots + (int64_t)(sum->invariant ? lane_id() : choice.ordinal) * sum->wire_bytes;
}

struct home_rows {
    lane_mask returned, identities; // the lanes that have one
    int count;                      // with the addends
};

EPF_DEVICE home_rows find_home_rows(const epf_comm *comm, const epf_sum *sum, epf_choice choice) {
    home_rows rows = {warp_ballot(brings_row(comm, sum, choice)),
                      warp_ballot(sum->identity.data && choice.expert >= comm->experts)};
    rows.count = count_lanes(rows.returned | rows.identities) + (sum->addends[0].data != NULL) +
                 (sum->addends[1].data != NULL);
    return rows;
}

// The lane's place among the token's `lanes` that have a row, in top-k order. A rank's row belongs
// to the rank's first lane, but stands where its last one does.
EPF_DEVICE int place_in_topk_order(const epf_comm *comm, epf_choice choice, lane_mask lanes) {
    bool sent = (unsigned)choice.expert < (unsigned)comm->experts;
    int last = highest_lane(warp_match(sent ? choice.ordinal : -1 - lane_id()));
    lane_mask places = warp_ballot(sent ? last == lane_id() : lanes >> lane_id() & 1);
    return count_lanes(places & lanes_below(last));
}

// Lists what the token's output sums, with a last `base` of 0. `row` is what the lane's choice
// brings. Returns the place of that row in the list.
EPF_DEVICE int list_home_rows(const epf_comm *comm, const epf_sum *sum, int token,
                              epf_choice choice, home_rows rows, const char *row, summand *list) {
    lane_mask lanes = rows.returned | rows.identities;
    bool identity = rows.identities >> lane_id() & 1;
    int place = identity ? count_lanes(rows.returned) + count_lanes(rows.identities & lanes_below())
                         : choice.ordinal;
    if (sum->invariant)
        place = count_lanes(lanes & lanes_below());
    int addends = rows.count - count_lanes(lanes), addend_place = count_lanes(lanes) + lane_id();
    if (sum->topk_order) {
        place = addends + (sum->invariant ? place : place_in_topk_order(comm, choice, lanes));
        addend_place = lane_id();
    }
    if (lanes >> lane_id() & 1)
        list[place] = {identity ? epf_row(sum->identity, token) : row,
                       identity || (sum->invariant && sum->weighted) ? choice.weight : 1.0f,
                       place == rows.count - 1 ? 0 : -1};
    if (lane_id() < addends)
        list[addend_place] = {
            epf_row(lane_id() || !sum->addends[0].data ? sum->addends[1] : sum->addends[0], token),
            1.0f, addend_place == rows.count - 1 ? 0 : -1};
    return place;
}

#endif
