// Holds every byte of one dispatch and one combine to the reference. The rows can fill tens of
// gigabytes, so their contents are chosen to leave the reference little arithmetic: tokens take
// their rows from a pool that is quantised once, and a row of results repeats a short random run.
#include "bench/exchange.h"

#include "bench/gpu.h"
#include "core/fp8.h"
#include "support/device.h"
#include "support/parallel.h"
#include "support/random.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

// Both are prime, so that no slip by a tile, a chunk or a rank's tokens lands on equal data.
#define POOL_ROWS 1021
#define RUN_LENGTH 61
#define CHUNK_BYTES (1 << 21)
#define MOST_WORKERS 16

typedef struct worker {
    epf_stream stream;
    char *chunk;   // rows on their way to or from the back end
    char *scratch; // a row
} worker;

struct checker {
    const cluster *all;
    const reference_exchange *route;
    epf_backend backend;
    int64_t hidden;
    // Differs from one check to the next, so that rows left from an earlier one cannot pass.
    uint64_t salt;

    int64_t pool_rows;
    uint16_t *values; // [pool_rows, hidden]
    uint8_t *codes;   // the same in FP8
    float *scales;    // [pool_rows, scale_count]

    int workers;
    worker worker[MOST_WORKERS];

    // No expert runs, so results in place are what lies in the rows' slots: [ranks][rows, hidden].
    uint16_t *results_in_place[EPF_MAX_RANKS];

    // The rank in hand, and what stands in its received rows.
    int rank;
    reference_origin *origins;
};

// One of a rank's arrays, to be written or compared.
typedef struct pass {
    const checker *check;
    const char *name; // of an array to compare; NULL to write
    const void *array;
    int64_t rows, row_bytes;
    bool received; // only some of its rows are in use
    const void *(*content)(const checker *check, int64_t row, void *scratch);
    atomic_int_fast64_t next_row; // the first that no worker has taken
} pass;

// Of either sign, and from 1/16 to 16 in size.
static void fill_randomly(uint16_t *values, int64_t count, uint64_t seed) {
    seed = random_bits(&seed);
    uint64_t bits = 0;
    for (int64_t at = 0; at < count; at++, bits >>= 16) {
        if (at % 4 == 0)
            bits = random_bits(&seed);
        values[at] = (bits & 0x83ff) + epf_float_to_bf16(0.0625f);
    }
}

static void fill_pool(void *context, int index) {
    const checker *check = context;
    for (int64_t row = index; row < check->pool_rows; row += check->workers) {
        uint16_t *values = check->values + row * check->hidden;
        fill_randomly(values, check->hidden, check->salt - 1 - row);
        if (check->all->options->fp8)
            reference_quantize(values, EPF_BFLOAT16, check->hidden, EPF_QUANTIZE_FP8,
                               check->codes + row * check->hidden,
                               check->scales + row * check->all->scale_count);
    }
}

static int64_t pool_row(const checker *check, int source, int64_t token) {
    return (check->all->work->first_token[source] + token) % check->pool_rows;
}

static const void *token_row(const checker *check, int source, int64_t token, bool fp8) {
    int64_t start = pool_row(check, source, token) * check->hidden;
    return fp8 ? (const void *)(check->codes + start) : check->values + start;
}

static const float *token_scales(const checker *check, int source, int64_t token) {
    return check->scales + pool_row(check, source, token) * check->all->scale_count;
}

static const void *input_row(const checker *check, int64_t token, void *scratch) {
    (void)scratch;
    return token_row(check, check->rank, token, check->all->rank->dispatch.dtype == EPF_BYTE);
}

static const void *input_scales(const checker *check, int64_t token, void *scratch) {
    (void)scratch;
    return token_scales(check, check->rank, token);
}

static const void *received_row(const checker *check, int64_t row, void *scratch) {
    (void)scratch;
    reference_origin origin = check->origins[row];
    return token_row(check, origin.source, origin.token, check->all->options->fp8);
}

static const void *received_scales(const checker *check, int64_t row, void *scratch) {
    (void)scratch;
    return token_scales(check, check->origins[row].source, check->origins[row].token);
}

static int64_t run_length(const checker *check) {
    return epf_min(RUN_LENGTH, check->hidden);
}

static const void *repeat_run(const checker *check, uint16_t *row) {
    for (int64_t filled = RUN_LENGTH; filled < check->hidden; filled *= 2)
        memcpy(row + filled, row, epf_min(filled, check->hidden - filled) * sizeof *row);
    return row;
}

static const void *result_run(void *context, int rank, int64_t row, reference_origin origin,
                              void *scratch) {
    (void)origin;
    const checker *check = context;
    fill_randomly(scratch, run_length(check), check->salt + row * EPF_MAX_RANKS + rank);
    return scratch;
}

static const void *result_row(const checker *check, int64_t row, void *scratch) {
    result_run((void *)check, check->rank, row, check->origins[row], scratch);
    return repeat_run(check, scratch);
}

static const void *whole_result(void *context, int rank, int64_t row, reference_origin origin,
                                void *scratch) {
    result_run(context, rank, row, origin, scratch);
    return repeat_run(context, scratch);
}

static const void *result_in_place(void *context, int rank, int64_t row, reference_origin origin,
                                   void *scratch) {
    (void)origin, (void)scratch;
    const checker *check = context;
    return check->results_in_place[rank] + row * check->hidden;
}

// A block of FP8 has the run's scale, unless it is a last one that is too short to hold the run.
static const void *combined_row(const checker *check, int64_t token, void *scratch) {
    const epf_combine_args *args = &check->all->rank[check->rank].combine;
    reference_sum sum = {.dtype = args->dtype,
                         .reduction = args->reduction,
                         .hidden = run_length(check),
                         .unweighted = args->unweighted,
                         .result = result_run,
                         .context = (void *)check,
                         .fp8 = args->flags & EPF_COMBINE_FP8};
    bool in_place = args->flags & EPF_COMBINE_IN_PLACE;
    bool repeats = !in_place && (!sum.fp8 || (check->hidden - 1) % EPF_FP8_BLOCK + 1 >= RUN_LENGTH);
    if (!repeats)
        sum.hidden = check->hidden, sum.result = in_place ? result_in_place : whole_result;
    reference_combine(check->route, &sum, check->rank, token, scratch);
    return repeats ? repeat_run(check, scratch) : scratch;
}

static void require_equal(const checker *check, const char *name, int64_t row, const void *found,
                          const void *expected, size_t bytes) {
    if (memcmp(found, expected, bytes) == 0)
        return;
    const uint8_t *left = found;
    const uint8_t *right = expected;
    size_t at = 0;
    while (left[at] == right[at])
        at++;
    bench_fail("wrong %s on rank %d: byte %zu of row %" PRId64 " is 0x%02x, not 0x%02x", name,
               check->rank, at, row, left[at], right[at]);
}

static void pass_chunk(const pass *job, const worker *self, int64_t first, int64_t count) {
    const checker *check = job->check;
    char *place = (char *)job->array + first * job->row_bytes;
    if (job->name)
        device_copy(check->backend, self->chunk, place, count * job->row_bytes, self->stream);
    for (int64_t row = first; row < first + count; row++) {
        const void *content = job->content(check, row, self->scratch);
        char *staged = self->chunk + (row - first) * job->row_bytes;
        if (job->name)
            require_equal(check, job->name, row, staged, content, job->row_bytes);
        else
            memcpy(staged, content, job->row_bytes);
    }
    if (!job->name)
        device_copy(check->backend, place, self->chunk, count * job->row_bytes, self->stream);
}

static bool in_use(const pass *job, int64_t row) {
    return !job->received || job->check->origins[row].source >= 0;
}

static void take_chunks(void *context, int index) {
    pass *job = context;
    int64_t share = epf_div_up(CHUNK_BYTES, job->row_bytes);
    for (int64_t row; (row = atomic_fetch_add(&job->next_row, share)) < job->rows;) {
        for (int64_t end = epf_min(row + share, job->rows); row < end; row++) {
            int64_t first = row;
            while (row < end && in_use(job, row))
                row++;
            if (row > first)
                pass_chunk(job, &job->check->worker[index], first, row - first);
        }
    }
}

static void run_pass(pass *job) {
    int64_t chunks = epf_div_up(job->rows * job->row_bytes, CHUNK_BYTES);
    run_threads(epf_min(job->check->workers, chunks), take_chunks, job);
}

static void load_routing(const checker *check, const bench_rank *rank) {
    const reference_routing *routing = &check->route->routings[check->rank];
    size_t choices = routing->tokens * check->route->topk;
    int64_t *ids = reference_alloc(choices, sizeof *ids);
    for (size_t choice = 0; choice < choices; choice++)
        ids[choice] = routing->ids[choice];
    device_copy(check->backend, (void *)rank->routing.ids, ids, choices * sizeof *ids,
                rank->stream);
    device_copy(check->backend, (void *)rank->routing.weights, routing->weights,
                choices * sizeof(float), rank->stream);
    free(ids);
}

static void load_inputs(const checker *check, const bench_rank *rank) {
    const cluster *all = check->all;
    int64_t tokens = rank->handle.tokens;
    if (!all->work->gated)
        load_routing(check, rank);
    run_pass(&(pass){check, .array = rank->dispatch.input, .rows = tokens,
                     .row_bytes = all->input_bytes, .content = input_row});
    if (rank->dispatch.input_scales)
        run_pass(&(pass){check, .array = rank->dispatch.input_scales, .rows = tokens,
                         .row_bytes = all->scale_count * sizeof(float), .content = input_scales});
    if (rank->combine.input)
        run_pass(&(pass){check, .array = rank->combine.input, .rows = rank->rows,
                         .row_bytes = check->hidden * sizeof(uint16_t), .received = true,
                         .content = result_row});
}

// For the caller to free.
static void *fetch(const checker *check, const void *array, size_t bytes) {
    void *copy = device_alloc(EPF_BACKEND_CPU, bytes);
    device_copy(check->backend, copy, array, bytes, check->worker->stream);
    return copy;
}

// Frees `expected`.
static void check_array(const checker *check, const char *name, const void *array, void *expected,
                        int64_t rows, size_t row_bytes) {
    char *found = fetch(check, array, rows * row_bytes);
    for (int64_t row = 0; row < rows; row++)
        require_equal(check, name, row, found + row * row_bytes, (char *)expected + row * row_bytes,
                      row_bytes);
    free(found);
    free(expected);
}

static void check_receipt(const checker *check, const bench_rank *rank) {
    size_t topk = check->route->topk;
    int locals = rank->info.local_experts;
    epf_receipt expected = {.expert_counts = reference_alloc(locals, sizeof(int32_t)),
                            .row_ids_dtype = EPF_INT64};
    if (rank->receipt.row_ids) {
        expected.row_ids = reference_alloc(rank->rows, topk * sizeof(int64_t));
        expected.row_weights = reference_alloc(rank->rows, topk * sizeof(float));
    }
    reference_receipt(check->route, check->rank, &expected);
    check_array(check, "expert counts", rank->receipt.expert_counts, expected.expert_counts, locals,
                sizeof(int32_t));
    if (!expected.row_ids)
        return;
    check_array(check, "row ids", rank->receipt.row_ids, expected.row_ids, rank->rows,
                topk * sizeof(int64_t));
    check_array(check, "row weights", rank->receipt.row_weights, expected.row_weights, rank->rows,
                topk * sizeof(float));
}

static void check_scale_columns(const checker *check, const bench_rank *rank) {
    int64_t count = check->all->scale_count;
    int64_t capacity = rank->handle.capacity;
    float *scales = fetch(check, rank->dispatch.output_scales, rank->rows * count * sizeof(float));
    float *gathered = (float *)check->worker->scratch;
    for (int64_t row = 0; row < rank->rows; row++) {
        if (check->origins[row].source < 0)
            continue;
        for (int64_t column = 0; column < count; column++)
            gathered[column] =
                scales[(row / capacity * count + column) * capacity + row % capacity];
        require_equal(check, "scales", row, gathered, received_scales(check, row, NULL),
                      count * sizeof(float));
    }
    free(scales);
}

static void check_rows_in_place(const checker *check, const bench_rank *rank) {
    const cluster *all = check->all;
    const epf_window *window = &rank->window;
    int32_t *slots = fetch(check, rank->dispatch.output_slots, rank->rows * sizeof *slots);
    char *rows = fetch(check, window->data, window->slots * window->slot_bytes);
    for (int64_t row = 0; row < rank->rows; row++) {
        if (check->origins[row].source < 0)
            continue;
        if (slots[row] < 0 || slots[row] >= window->slots)
            bench_fail("wrong slot on rank %d: row %" PRId64 " has %d", check->rank, row,
                       slots[row]);
        const char *slot = rows + slots[row] * window->slot_bytes;
        require_equal(check, "dispatched rows", row, slot, received_row(check, row, NULL),
                      all->row_bytes);
        require_equal(check, "scales", row, slot + epf_round_up(all->row_bytes, EPF_VECTOR_BYTES),
                      received_scales(check, row, NULL), all->scale_count * sizeof(float));
        if (all->options->results_in_place)
            memcpy(check->results_in_place[check->rank] + row * check->hidden, slot,
                   check->hidden * sizeof(uint16_t));
    }
    free(slots);
    free(rows);
}

static void check_copied_rows(const checker *check, const bench_rank *rank) {
    const cluster *all = check->all;
    run_pass(&(pass){check, "dispatched rows", rank->dispatch.output, rank->rows, all->row_bytes,
                     .received = true, .content = received_row});
    if (rank->dispatch.output_scales_column_stride)
        check_scale_columns(check, rank);
    else if (all->scale_count)
        run_pass(&(pass){check, "scales", rank->dispatch.output_scales, rank->rows,
                         all->scale_count * sizeof(float), .received = true,
                         .content = received_scales});
}

static void check_dispatch(const checker *check, const bench_rank *rank) {
    check_receipt(check, rank);
    (check->all->options->in_place ? check_rows_in_place : check_copied_rows)(check, rank);
}

static void check_combine(const checker *check, const bench_rank *rank) {
    run_pass(&(pass){check, "combined rows", rank->combine.output, rank->handle.tokens,
                     check->hidden * sizeof(uint16_t), .content = combined_row});
}

static void visit_ranks(checker *check, void (*visit)(const checker *, const bench_rank *)) {
    for (check->rank = 0; check->rank < check->all->ranks; check->rank++) {
        check->origins = reference_origins(check->route, check->rank);
        visit(check, &check->all->rank[check->rank]);
        free(check->origins);
    }
}

checker *checker_create(const exchange_options *options) {
    checker *check = reference_alloc(1, sizeof *check);
    size_t row_bytes = options->hidden * sizeof(float);
    size_t chunk_bytes = epf_round_up(CHUNK_BYTES + row_bytes, 4096);
    check->backend = options->backend;
    check->hidden = options->hidden;
    check->workers = epf_min(usable_cores(), MOST_WORKERS);
    char *chunks = check->backend == EPF_BACKEND_CUDA
                       ? gpu_pinned_alloc(check->workers * chunk_bytes)
                       : device_alloc(EPF_BACKEND_CPU, check->workers * chunk_bytes);
    for (int index = 0; index < check->workers; index++)
        check->worker[index] = (worker){.chunk = chunks + index * chunk_bytes,
                                        .scratch = device_alloc(EPF_BACKEND_CPU, row_bytes)};
    return check;
}

static void free_pool(const checker *check) {
    free(check->values);
    free(check->codes);
    free(check->scales);
}

void checker_destroy(checker *check) {
    free_pool(check);
    if (check->backend == EPF_BACKEND_CUDA)
        gpu_pinned_free(check->worker->chunk);
    else
        free(check->worker->chunk);
    for (int index = 0; index < check->workers; index++)
        free(check->worker[index].scratch);
    free(check);
}

void check_step(checker *check, const cluster *all, int step) {
    free_pool(check);
    check->all = all;
    check->route = &all->work->routes[step];
    check->salt += UINT64_C(1) << 48;
    check->pool_rows = epf_min(all->work->tokens, POOL_ROWS);
    check->values = reference_alloc(check->pool_rows * check->hidden, sizeof *check->values);
    check->codes = reference_alloc(check->pool_rows * check->hidden, sizeof *check->codes);
    check->scales = reference_alloc(check->pool_rows * all->scale_count, sizeof *check->scales);
    // Streams of the workers' own could take hardware queues that concurrent ranks need.
    for (int index = 0; index < check->workers; index++)
        check->worker[index].stream = all->rank[index % all->ranks].stream;

    run_threads(check->workers, fill_pool, check);
    visit_ranks(check, load_inputs);
    cluster_run(all, all->work->gated ? LAYER : ROUND_TRIP);
    check_again(check);
}

void wipe_outputs(const cluster *all) {
    for (const bench_rank *rank = all->rank; rank < all->rank + all->ranks; rank++) {
        const struct {
            void *data;
            size_t bytes;
        } outputs[] = {
            {rank->receipt.expert_counts, rank->info.local_experts * sizeof(int32_t)},
            {rank->dispatch.output, rank->rows * all->row_bytes},
            {rank->dispatch.output_scales, rank->rows * all->scale_count * sizeof(float)},
            {rank->dispatch.output_slots, rank->rows * sizeof(int32_t)},
            {rank->combine.output, rank->handle.tokens * all->options->hidden * sizeof(uint16_t)}};
        for (size_t at = 0; at < EPF_COUNT_OF(outputs); at++)
            if (outputs[at].data)
                device_fill(all->options->backend, outputs[at].data, 0xff, outputs[at].bytes,
                            rank->stream);
    }
}

void check_again(checker *check) {
    const cluster *all = check->all;
    int kept = all->options->results_in_place ? all->ranks : 0;
    for (int r = 0; r < kept; r++)
        check->results_in_place[r] =
            reference_alloc(check->route->received[r] * check->hidden, sizeof(uint16_t));
    visit_ranks(check, check_dispatch);
    visit_ranks(check, check_combine);
    for (int r = 0; r < kept; r++)
        free(check->results_in_place[r]);
}
