// A network for NCCL's RMA plug-in interface (version 14), over which NCCL runs GIN through its own
// proxy without a network card. Ranks are threads or processes of one host, on device 0. Puts pass
// through local sockets and the GPU's copy engines, as late and as far out of order as GIN allows.
#include "comm/system.h"
#include "device/gpu.h"
#include "support/delayed.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#if EPF_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#define MOST_RANKS 16
#define MOST_REGIONS 256
#define STAGE_BYTES (1 << 19)
#define USUAL_DELAY_NS 30000

// ---- NCCL's types, which its wheel has no header for ----

enum {
    SUCCESS = 0,
    INVALID_USAGE = 5,
    HOST_MEMORY = 1,
    GPU_MEMORY = 2,
    SIGNAL_INCREMENTS = 1,
    GIN_PROXY = 2
};

typedef struct net_properties {
    const char *name, *pci_path;
    uint64_t guid;
    int memory_kinds, registers_globally, forces_flush, speed, port;
    float latency;
    int most_comms, most_receives, device_type, device_version, devices, device_numbers[8];
    size_t most_p2p_bytes, most_collective_bytes;
    int most_requests;
    int16_t rail, plane;
} net_properties;

// ---- Memory ----

#define REQUIRE(condition)                                                                         \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : (fprintf(stderr, "the RMA plug-in: %s is false (%s)\n", #condition, epf_last_error()),  \
            _exit(1)))

// Registration is collective, so a region has the same number on every rank.
typedef struct region {
    char *base; // NULL once it is deregistered
    size_t bytes;
    int kind, number;
} region;

// Pinned memory for one communicator's copies. It is never freed, since that would wait for kernels
// which wait for the network.
typedef struct stage {
    char read[STAGE_BYTES], written[STAGE_BYTES];
    uint64_t word;
    struct stage *next_spare;
} stage;

typedef struct comm {
    int ranks, out[MOST_RANKS], in[MOST_RANKS];
    delayed *transfers;
    pthread_t receiver;
    stage *stage;
    int64_t written_bytes; // that the receiver's copies may yet read
    pthread_rwlock_t lock; // guards the regions
    region regions[MOST_REGIONS];
    int region_count;
} comm;

// All ranks of a process copy on one stream, since a GPU has only so many queues. None holds the
// lock while it waits for that stream, which takes a time slice if other processes use the GPU.
static struct {
    pthread_mutex_t lock;
    epf_stream stream;
    stage *spares;
} copier = {.lock = PTHREAD_MUTEX_INITIALIZER};

// Each rank has three threads that wait for the GPU. If they spun, those of several ranks would
// keep each other from the cores.
static void start_copier(void) {
#if EPF_WITH_CUDA
    (void)cudaSetDeviceFlags(cudaDeviceScheduleYield);
#endif
    REQUIRE(epf_gpu_create_stream(true, &copier.stream) == EPF_OK);
}

static stage *take_stage(void) {
    pthread_mutex_lock(&copier.lock);
    if (!copier.stream)
        start_copier();
    stage *taken = copier.spares;
    if (taken)
        copier.spares = taken->next_spare;
    else
        REQUIRE(epf_gpu_allocate(EPF_MEMORY_MAPPED, sizeof *taken, (void **)&taken) == EPF_OK);
    pthread_mutex_unlock(&copier.lock);
    return taken;
}

static void return_stage(stage *spare) {
    pthread_mutex_lock(&copier.lock);
    spare->next_spare = copier.spares;
    copier.spares = spare;
    pthread_mutex_unlock(&copier.lock);
}

static void await_copies(void) {
    int mode = epf_gpu_relax_capture_mode();
    REQUIRE(epf_gpu_synchronize(copier.stream) == EPF_OK);
    epf_gpu_restore_capture_mode(mode);
}

static void start_copy(const region *where, void *to, const void *from, int64_t bytes) {
    if (where->kind == HOST_MEMORY)
        memcpy(to, from, (size_t)bytes);
    else
        REQUIRE(epf_gpu_copy(to, from, (size_t)bytes, copier.stream) == EPF_OK);
}

// NULL if the region is no longer registered, and is to be left alone.
static char *place_in(const region *where, int64_t offset, int64_t bytes) {
    REQUIRE(offset >= 0 && (size_t)(offset + bytes) <= where->bytes);
    return where->base ? where->base + offset : NULL;
}

// `pinned` has room for the bytes, or for STAGE_BYTES.
static void read_region(const region *where, int64_t offset, void *pinned, char *data,
                        int64_t bytes) {
    const char *place = place_in(where, offset, bytes);
    for (int64_t done = 0; place && done < bytes; done += STAGE_BYTES) {
        int64_t part = epf_min(bytes - done, STAGE_BYTES);
        start_copy(where, pinned, place + done, part);
        await_copies();
        memcpy(data + done, pinned, (size_t)part);
    }
}

// The stream keeps writes in order, so the receiver waits only when its stage is full.
static void write_region(comm *self, const region *where, int64_t offset, const char *data,
                         int64_t bytes) {
    char *place = place_in(where, offset, bytes);
    for (int64_t done = 0; place && done < bytes; done += STAGE_BYTES) {
        int64_t part = epf_min(bytes - done, STAGE_BYTES);
        if (self->written_bytes + part > STAGE_BYTES) {
            await_copies();
            self->written_bytes = 0;
        }
        char *pinned =
            memcpy(self->stage->written + self->written_bytes, data + done, (size_t)part);
        self->written_bytes += epf_round_up(part, 16);
        start_copy(where, place + done, pinned, part);
    }
}

static int register_region(comm *self, char *base, size_t bytes, int kind, uint64_t flags,
                           region **handle) {
    (void)flags;
    pthread_rwlock_wrlock(&self->lock);
    int number = self->region_count++;
    REQUIRE(number < MOST_REGIONS);
    *handle = &self->regions[number];
    **handle = (region){base, bytes, kind, number};
    pthread_rwlock_unlock(&self->lock);
    return SUCCESS;
}

static int deregister_region(comm *self, region *handle) {
    pthread_rwlock_wrlock(&self->lock);
    if (handle)
        handle->base = NULL;
    pthread_rwlock_unlock(&self->lock);
    await_copies();
    return SUCCESS;
}

// ---- Transfers ----

// False if the peer has gone.
static bool pass(int socket, void *data, size_t bytes, bool sends) {
    for (char *at = data; bytes > 0;) {
        ssize_t done = sends ? send(socket, at, bytes, MSG_NOSIGNAL) : recv(socket, at, bytes, 0);
        if (done <= 0)
            return false;
        at += done;
        bytes -= (size_t)done;
    }
    return true;
}

static void read_source(void *context, const transfer *put, char *data) {
    comm *self = context;
    pthread_rwlock_rdlock(&self->lock);
    read_region(&self->regions[put->source_region], put->from, self->stage->read, data, put->bytes);
    pthread_rwlock_unlock(&self->lock);
}

// So a signal is complete before it has landed.
static void send_transfer(void *context, const transfer *what, const char *data) {
    int socket = ((comm *)context)->out[what->peer];
    if (pass(socket, (void *)what, sizeof *what, true))
        pass(socket, (void *)data, (size_t)what->bytes, true);
}

// The addition need not be atomic, since no kernel writes a word that signals add to.
static void land(comm *self, const transfer *what, const char *data) {
    uint64_t word = 0;
    pthread_rwlock_rdlock(&self->lock);
    write_region(self, &self->regions[what->region], what->to, data, what->bytes);
    if (what->adds) {
        const region *where = &self->regions[what->word_region];
        read_region(where, what->word, &self->stage->word, (char *)&word, sizeof word);
        word += what->amount;
        write_region(self, where, what->word, (char *)&word, sizeof word);
    }
    pthread_rwlock_unlock(&self->lock);
}

static bool receive_transfer(comm *self, int socket) {
    transfer what;
    if (!pass(socket, &what, sizeof what, false))
        return false;
    char *data = malloc((size_t)what.bytes + 1);
    REQUIRE(data);
    bool came = pass(socket, data, (size_t)what.bytes, false);
    if (came)
        land(self, &what, data);
    free(data);
    return came;
}

// It ends when all sockets are shut down.
static void *receive(void *argument) {
    comm *self = argument;
    struct pollfd sockets[MOST_RANKS];
    for (int at = 0; at < self->ranks; at++)
        sockets[at] = (struct pollfd){self->in[at], POLLIN, 0};
    for (int open = self->ranks; open > 0;) {
        if (poll(sockets, (nfds_t)self->ranks, -1) <= 0)
            continue;
        for (int at = 0; at < self->ranks; at++) {
            if (!sockets[at].revents || receive_transfer(self, sockets[at].fd))
                continue;
            sockets[at].fd = -1;
            open--;
        }
    }
    return NULL;
}

// A request is a flag, so that the proxy's polling takes no lock from the thread that it awaits.
static int put_signal(comm *self, int context, uint64_t from, const region *source, size_t bytes,
                      uint64_t to, const region *target, uint32_t rank, uint64_t word,
                      const region *words, uint64_t amount, uint32_t operation, bool strong,
                      bool **request) {
    transfer what = {.peer = (int32_t)rank,
                     .channel = context,
                     .source_region = bytes ? source->number : 0,
                     .region = bytes ? target->number : 0,
                     .word_region = words ? words->number : 0,
                     .adds = words,
                     .strong = strong,
                     .from = (int64_t)from,
                     .to = bytes ? (int64_t)to : 0,
                     .bytes = (int64_t)bytes,
                     .word = (int64_t)word,
                     .amount = operation == SIGNAL_INCREMENTS ? 1 : amount};
    *request = calloc(1, sizeof **request);
    REQUIRE(*request);
    delayed_add(self->transfers, what, *request);
    return SUCCESS;
}

static int put(comm *self, int context, uint64_t from, const region *source, size_t bytes,
               uint64_t to, const region *target, uint32_t rank, bool **request) {
    return put_signal(self, context, from, source, bytes, to, target, rank, 0, NULL, 0, 0, false,
                      request);
}

static int test(comm *self, bool *request, int *done) {
    (void)self;
    *done = __atomic_load_n(request, __ATOMIC_ACQUIRE);
    if (*done)
        free(request);
    return SUCCESS;
}

// ---- Connections ----

static int init(void **context) {
    *context = &copier;
    return SUCCESS;
}

static int count_devices(int *count) {
    *count = 1;
    return SUCCESS;
}

static int describe(int device, net_properties *properties) {
    (void)device;
    *properties = (net_properties){.name = "delayed",
                                   .guid = 0x100,
                                   .memory_kinds = HOST_MEMORY | GPU_MEMORY,
                                   .speed = 10000,
                                   .most_comms = 65536,
                                   .most_receives = 8,
                                   .device_type = GIN_PROXY,
                                   .devices = 1,
                                   .most_p2p_bytes = 1 << 30,
                                   .most_collective_bytes = 1 << 30,
                                   .most_requests = 1,
                                   .rail = -1,
                                   .plane = -1};
    return SUCCESS;
}

static int start_listening(void *context, int device, void *handle, intptr_t *listener) {
    static atomic_int serial;
    (void)context, (void)device;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "epflow-rma-%d-%d", (int)getpid(),
             serial++);
    int listening = socket(AF_UNIX, SOCK_STREAM, 0);
    REQUIRE(listening >= 0 && bind(listening, (void *)&address, sizeof address) == 0);
    REQUIRE(listen(listening, MOST_RANKS) == 0);
    memcpy(handle, &address, sizeof address);
    *listener = listening;
    return SUCCESS;
}

static int stop_listening(intptr_t listener) {
    close((int)listener);
    return SUCCESS;
}

static int connect_all(void *context, void **handles, int ranks, int rank, intptr_t listener,
                       comm **made) {
    (void)context;
    comm *self = *made = calloc(1, sizeof *self);
    REQUIRE(self && ranks <= MOST_RANKS);
    self->stage = take_stage();
    pthread_rwlock_init(&self->lock, NULL);
    self->ranks = ranks;
    for (int peer = 0; peer < ranks; peer++) {
        int out = self->out[peer] = socket(AF_UNIX, SOCK_STREAM, 0);
        REQUIRE(out >= 0 && connect(out, handles[peer], sizeof(struct sockaddr_un)) == 0);
    }
    for (int at = 0; at < ranks; at++)
        REQUIRE((self->in[at] = accept((int)listener, NULL, NULL)) >= 0);
    self->transfers = delayed_create(
        (delayed_ends){self, read_source, send_transfer, USUAL_DELAY_NS}, (uint64_t)rank + 1);
    REQUIRE(pthread_create(&self->receiver, NULL, receive, self) == 0);
    return SUCCESS;
}

static int disconnect(comm *self) {
    delayed_destroy(self->transfers);
    for (int at = 0; at < self->ranks; at++)
        shutdown(self->in[at], SHUT_RDWR);
    pthread_join(self->receiver, NULL);
    for (int at = 0; at < self->ranks; at++)
        close(self->in[at]), close(self->out[at]);
    await_copies();
    return_stage(self->stage);
    pthread_rwlock_destroy(&self->lock);
    free(self);
    return SUCCESS;
}

static int create_context(comm *self, const void *config, comm **context) {
    (void)config;
    *context = self;
    return SUCCESS;
}

static int find_error(comm *self, bool *failed) {
    (void)self;
    *failed = false;
    return SUCCESS;
}

static int do_nothing(void) {
    return SUCCESS;
}

static int refuse(void) {
    return INVALID_USAGE;
}

// In the order of ncclRma_v14_t. There is no dma-buf, no get, and so no flush of gets.
__attribute__((visibility("default")))
const void *ncclRmaPlugin_v14[] = {"delayed",       init,
                                   count_devices,   describe,
                                   start_listening, connect_all,
                                   create_context,  register_region,
                                   refuse,          deregister_region,
                                   do_nothing,      disconnect,
                                   stop_listening,  put,
                                   put_signal,      refuse,
                                   refuse,          test,
                                   do_nothing,      find_error,
                                   do_nothing};
