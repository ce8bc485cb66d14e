// A Mixture-of-Experts layer on four ranks, checked against the same layer computed on one.
//
//     epf_layer: logits -> gate -> dispatch -> the rank's experts -> combine -> output
//
// Each rank is a thread here; processes would differ only in how they start. The layer runs on the
// GPU if there is one. Only the router's logits are the caller's part.
#include <epflow/epflow.h>

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    RANKS = 4,
    EXPERTS = 16,
    LOCAL_EXPERTS = EXPERTS / RANKS,
    TOPK = 4,
    TOKENS = 32, // of each rank
    HIDDEN = 256,
    INNER = 128
};

static epf_backend backend;
static int32_t devices;

static _Noreturn void fail(const char *message) {
    fprintf(stderr, "moe_layer: %s\n", message);
    exit(1);
}

static void require(epf_status status) {
    if (status != EPF_OK)
        fail(epf_last_error());
}

// ---- Streams and copies ----

#if WITH_CUDA
#include <cuda_runtime_api.h>

static void require_cuda(cudaError_t error) {
    if (error != cudaSuccess)
        fail(cudaGetErrorString(error));
}
#define ON_GPU(call) require_cuda(backend == EPF_BACKEND_CUDA ? (call) : cudaSuccess)
#else
#define ON_GPU(call) ((void)0)
#endif

// Returns once `stream` has reached the copy and done it.
static void copy(void *to, const void *from, size_t bytes, epf_stream stream) {
    (void)stream;
    // Waiting inside the copy would hold a driver lock that other ranks need to launch their work.
    ON_GPU(cudaStreamSynchronize(stream));
    ON_GPU(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
    ON_GPU(cudaStreamSynchronize(stream));
    if (backend == EPF_BACKEND_CPU)
        memcpy(to, from, bytes);
}

// ---- The model ----

typedef uint16_t bfloat16; // the upper half of a float

static bfloat16 router[EXPERTS][HIDDEN];
// SwiGLU feed-forward networks. Each has its gate's INNER rows, and then those of up.
static bfloat16 gate_up[EXPERTS][2 * INNER][HIDDEN], down[EXPERTS][HIDDEN][INNER];
static bfloat16 inputs[RANKS][TOKENS][HIDDEN], outputs[RANKS][TOKENS][HIDDEN];

// Mixtral's rule: the best experts by softmax, with weights that sum to 1.
static const epf_gate_args rule = {
    .size = sizeof rule, .topk = TOPK, .score = EPF_SCORE_SOFTMAX, .renormalize = true};

typedef union float_bits {
    float value;
    uint32_t bits;
} float_bits;

static float widen(bfloat16 value) {
    return (float_bits){.bits = (uint32_t)value << 16}.value;
}

static void fill_randomly(void *array, size_t bytes, float amplitude) {
    for (size_t at = 0; at < bytes / sizeof(bfloat16); at++)
        ((bfloat16 *)array)[at] = (float_bits){amplitude * (float)(2 * drand48() - 1)}.bits >> 16;
}

static void run_router(const bfloat16 *row, float *logits) {
    for (int expert = 0; expert < EXPERTS; expert++) {
        logits[expert] = 0;
        for (int at = 0; at < HIDDEN; at++)
            logits[expert] += widen(router[expert][at]) * widen(row[at]);
    }
}

// ---- The layer on several ranks ----

// What a rank keeps where the back end works.
typedef struct arrays {
    bfloat16 gate_up[LOCAL_EXPERTS][2 * INNER][HIDDEN], down[LOCAL_EXPERTS][HIDDEN][INNER];
    bfloat16 input[TOKENS][HIDDEN], output[TOKENS][HIDDEN];
    float logits[TOKENS][EXPERTS];
    int32_t counts[LOCAL_EXPERTS];
} arrays;

static struct rank {
    pthread_t thread;
    int index;
    epf_stream stream;
    epf_group *group;
    arrays *device;
    int32_t counts[LOCAL_EXPERTS];
} ranks[RANKS];

static pthread_barrier_t all_ranks;

static void join_group(struct rank *rank) {
    epf_group_config config = {.size = sizeof config,
                               .backend = backend,
                               .device = rank->index % devices,
                               .experts = EXPERTS,
                               .max_topk = TOPK,
                               .dtype = EPF_BFLOAT16,
                               .hidden = HIDDEN,
                               .max_tokens = TOKENS,
                               .arena_bytes = 16 << 20,
                               .sms = 4}; // ranks that share a GPU must fit on it together
    ON_GPU(cudaSetDevice(config.device));
    ON_GPU(cudaStreamCreateWithFlags((cudaStream_t *)&rank->stream, cudaStreamNonBlocking));

    char name[64];
    snprintf(name, sizeof name, "moe_layer-%d", (int)getpid());
    epf_bootstrap bootstrap = {.size = sizeof bootstrap};
    require(epf_bootstrap_open_local(name, rank->index, RANKS, 0, &bootstrap));
    require(epf_group_create(&config, &bootstrap, &rank->group));
    epf_bootstrap_close_local(&bootstrap);
}

static void load_arrays(struct rank *rank) {
    // Any memory of the back end would do; the arena saves telling the two apart.
    require(epf_group_alloc(rank->group, sizeof(arrays), (void **)&rank->device));
    arrays *device = rank->device;
    int first_expert = rank->index * LOCAL_EXPERTS;
    float logits[TOKENS][EXPERTS];
    for (int token = 0; token < TOKENS; token++)
        run_router(inputs[rank->index][token], logits[token]);
    copy(device->gate_up, gate_up + first_expert, sizeof device->gate_up, rank->stream);
    copy(device->down, down + first_expert, sizeof device->down, rank->stream);
    copy(device->input, inputs[rank->index], sizeof device->input, rank->stream);
    copy(device->logits, logits, sizeof device->logits, rank->stream);
}

static void run_layer(struct rank *rank) {
    arrays *device = rank->device;
    epf_experts experts = {.size = sizeof experts,
                           .backend = backend,
                           .count = LOCAL_EXPERTS,
                           .hidden = HIDDEN,
                           .intermediate = INNER,
                           .dtype = EPF_BFLOAT16,
                           .gate_up = device->gate_up,
                           .down = device->down};
    epf_gate_args gate = rule;
    gate.logits = device->logits;
    epf_receipt receipt = {.size = sizeof receipt, .expert_counts = device->counts};
    epf_layer_args layer = {.size = sizeof layer,
                            .experts = &experts,
                            .tokens = TOKENS,
                            .input = device->input,
                            .output = device->output,
                            .gate = &gate,
                            .receipt = &receipt}; // optional
    require(epf_layer_bytes(rank->group, &layer, &layer.workspace_bytes));
    require(epf_group_alloc(rank->group, layer.workspace_bytes, &layer.workspace));
    require(epf_layer(rank->group, &layer, rank->stream));

    copy(outputs[rank->index], device->output, sizeof device->output, rank->stream);
    copy(rank->counts, device->counts, sizeof device->counts, rank->stream);
    require(epf_group_check(rank->group));
}

static void *run_rank(void *argument) {
    struct rank *rank = argument;
    join_group(rank);
    load_arrays(rank);
    // Creating and destroying a group can wait for the whole GPU. Where ranks share one, neither
    // may happen while a rank's kernel waits there for its peers.
    pthread_barrier_wait(&all_ranks);
    run_layer(rank);
    pthread_barrier_wait(&all_ranks);
    epf_group_destroy(rank->group);
    ON_GPU(cudaStreamDestroy(rank->stream));
    return NULL;
}

// ---- The layer on one rank ----

static float dot(const bfloat16 *weights, const float *row, int length) {
    float sum = 0;
    for (int at = 0; at < length; at++)
        sum += widen(weights[at]) * row[at];
    return sum;
}

static void add_expert(int expert, float weight, const float *row, float *sum) {
    float inner[INNER];
    for (int at = 0; at < INNER; at++) {
        float gate = dot(gate_up[expert][at], row, HIDDEN);
        inner[at] = gate / (1 + expf(-gate)) * dot(gate_up[expert][INNER + at], row, HIDDEN);
    }
    for (int at = 0; at < HIDDEN; at++)
        sum[at] += weight * dot(down[expert][at], inner, INNER);
}

// Returns how far `output` lies from the layer's result for `input`, as a share of that result.
static double relative_error(const bfloat16 *input, const bfloat16 *output) {
    float row[HIDDEN], logits[EXPERTS], weights[TOPK], sum[HIDDEN] = {0};
    int32_t ids[TOPK];
    epf_gate_args gate = rule;
    gate.experts = EXPERTS;
    gate.tokens = 1;
    gate.logits = logits;
    gate.ids = ids;
    gate.weights = weights;
    run_router(input, logits);
    require(epf_gate(&gate, NULL));
    for (int at = 0; at < HIDDEN; at++)
        row[at] = widen(input[at]);
    for (int k = 0; k < TOPK; k++)
        add_expert(ids[k], weights[k], row, sum);
    double errors = 0, squares = 0;
    for (int at = 0; at < HIDDEN; at++) {
        errors += pow(widen(output[at]) - sum[at], 2);
        squares += pow(sum[at], 2);
    }
    return sqrt(errors / squares);
}

int main(void) {
    if (epf_device_count(EPF_BACKEND_CUDA, &devices) == EPF_OK) {
        backend = EPF_BACKEND_CUDA;
        printf("Using the GPU (%d found).\n", devices);
    } else {
        backend = EPF_BACKEND_CPU;
        devices = 1;
        printf("Using the CPU (%s).\n", epf_last_error());
    }
    fill_randomly(inputs, sizeof inputs, 1);
    fill_randomly(router, sizeof router, 0.1f);
    fill_randomly(gate_up, sizeof gate_up, 0.1f);
    fill_randomly(down, sizeof down, 0.1f);

    pthread_barrier_init(&all_ranks, NULL, RANKS);
    for (int index = 0; index < RANKS; index++) {
        ranks[index].index = index;
        if (pthread_create(&ranks[index].thread, NULL, run_rank, &ranks[index]) != 0)
            fail("cannot start a thread");
    }
    for (int index = 0; index < RANKS; index++)
        pthread_join(ranks[index].thread, NULL);

    double worst = 0;
    for (int index = 0; index < RANKS; index++) {
        printf("Rank %d: its experts got", index);
        for (int local = 0; local < LOCAL_EXPERTS; local++)
            printf(" %d", ranks[index].counts[local]);
        printf(" rows.\n");
        for (int token = 0; token < TOKENS; token++) {
            double error = relative_error(inputs[index][token], outputs[index][token]);
            worst = isnan(error) ? INFINITY : fmax(worst, error);
        }
    }
    bool matches = worst < 0.01; // bfloat16 has 8 bits
    printf("%d tokens through %d of %d experts on %d ranks %s the layer on one rank "
           "(largest relative error %.1e).\n",
           RANKS * TOKENS, TOPK, EXPERTS, RANKS, matches ? "match" : "DO NOT MATCH", worst);
    return matches ? 0 : 1;
}
