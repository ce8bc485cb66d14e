// Damaged messages from a peer, as another version or a faulty all-gather would send, end in a
// status of the API with a message. The peer is a mock, on a socket that only this test names.
#include "check.h"
#include "comm/socket.h"
#include "comm/star.h"
#include "mutate.h"

#include <epflow/group.h>

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define PATIENCE_NS (30 * EPF_NS_PER_SECOND)
#define PAYLOAD INT32_C(0x01020304)

static char socket_name[EPF_SOCKET_NAME_BYTES];

static int64_t deadline(void) {
    return epf_now_ns() + PATIENCE_NS;
}

static bool is_sound(epf_status status, int seed) {
    CHECK_THAT((unsigned)status <= EPF_ERROR_EXPERT_ID, "seed %d: the status is %d", seed,
               (int)status);
    CHECK_THAT(status == EPF_OK || *epf_last_error(), "seed %d: there is no message", seed);
    return status == EPF_OK;
}

// Says it all and hangs up, so that the other end never waits for more.
static void recite(int link, const sample *speech) {
    (void)epf_socket_send(link, speech->bytes, speech->length, deadline());
    shutdown(link, SHUT_WR);
}

static epf_status join_and_gather(epf_star *star, int32_t all[2]) {
    epf_status status = epf_star_join(star, false);
    if (status == EPF_OK)
        status = epf_star_gather(star, &(int32_t){0}, all, sizeof *all);
    epf_star_close(star);
    return status;
}

typedef epf_status (*hearer)(const sample *speech, int32_t all[2]);

static int count_accepted(hearer hear, const sample *original, int rounds) {
    int accepted = 0;
    for (int seed = 0; seed < rounds; seed++) {
        int32_t all[2];
        sample speech = *original;
        mutate(&speech, (uint64_t)seed);
        accepted += is_sound(hear(&speech, all), seed);
    }
    return accepted;
}

// ---- The built-in bootstrap's hub ----

// All that will ever come has come before the hub looks, so it needs no time to wait.
static epf_status hear_as_hub(const sample *speech, int32_t all[2]) {
    epf_star *star = NULL;
    int link = -1;
    CHECK_OK(epf_star_create(socket_name, 0, 2, 1, &star));
    CHECK_OK(epf_socket_open(&link));
    CHECK_OK(epf_socket_connect(link, socket_name, false, deadline()));
    recite(link, speech);
    epf_status status = join_and_gather(star, all);
    epf_close(&link);
    return status;
}

static void append_request(sample *speech, uint64_t bytes) {
    sample_append(speech, "\1", 1);
    sample_append(speech, (int32_t[]){1, 2}, 2 * sizeof(int32_t));
    sample_append(speech, &bytes, sizeof bytes);
}

static void requests(void) {
    sample speech = {0};
    append_request(&speech, 0);
    size_t second = speech.length;
    append_request(&speech, sizeof(int32_t));
    size_t payload = speech.length;
    sample_append(&speech, &(int32_t){PAYLOAD}, sizeof(int32_t));
    int32_t all[2] = {0};
    CHECK_OK(hear_as_hub(&speech, all));
    CHECK(all[1] == PAYLOAD);

    for (size_t at = second; at < payload; at++) {
        sample damaged = speech;
        damaged.bytes[at] ^= 0x40;
        CHECK_FAILS(hear_as_hub(&damaged, all), EPF_ERROR_MISMATCH, "rank 1");
    }
    int rounds = fuzz_rounds(5000), accepted = count_accepted(hear_as_hub, &speech, rounds);
    CHECK_THAT(accepted > 0 && accepted < rounds, "%d of %d were accepted", accepted, rounds);
}

// ---- A spoke ----

typedef struct mock_hub {
    int listener, link;
    const sample *speech;
} mock_hub;

static void *answer_spoke(void *argument) {
    mock_hub *hub = argument;
    CHECK_OK(epf_socket_poll(&(struct pollfd){hub->listener, POLLIN, 0}, 1, deadline()));
    CHECK_OK(epf_socket_accept(hub->listener, &hub->link));
    recite(hub->link, hub->speech);
    return NULL;
}

static epf_status hear_as_spoke(const sample *speech, int32_t all[2]) {
    mock_hub hub = {-1, -1, speech};
    epf_star *star = NULL;
    pthread_t thread;
    CHECK_OK(epf_socket_open(&hub.listener));
    CHECK_OK(epf_socket_listen(hub.listener, socket_name));
    CHECK_OK(epf_star_create(socket_name, 1, 2, PATIENCE_NS, &star));
    CHECK(pthread_create(&thread, NULL, answer_spoke, &hub) == 0);
    epf_status status = join_and_gather(star, all);
    CHECK(pthread_join(thread, NULL) == 0);
    epf_close(&hub.link);
    epf_close(&hub.listener);
    return status;
}

static void verdicts(void) {
    sample success = {0}, failure = {0};
    sample_append(&success, (int32_t[]){EPF_OK, 0, EPF_OK, 0, PAYLOAD, 0}, 6 * sizeof(int32_t));
    sample_append(&failure, (int32_t[]){EPF_OK, 0, EPF_ERROR_TIMEOUT, 4}, 4 * sizeof(int32_t));
    sample_append(&failure, "late", 4);
    int32_t all[2] = {0};
    CHECK_OK(hear_as_spoke(&success, all));
    CHECK(all[0] == PAYLOAD);
    CHECK_FAILS(hear_as_spoke(&failure, all), EPF_ERROR_TIMEOUT, "late");

    int rounds = fuzz_rounds(1000);
    int accepted = count_accepted(hear_as_spoke, &success, rounds) +
                   count_accepted(hear_as_spoke, &failure, rounds);
    CHECK_THAT(accepted > 0 && accepted < 2 * rounds, "%d were accepted", accepted);
}

// ---- What ranks tell each other while they create a group ----

// Rank 0 of 2, which says what rank 1 said, but for its number in a vote and for the damage.
typedef struct mirror {
    int gathers, damaged_gather;
    uint64_t seed;
} mirror;

static int reflect(void *context, const void *mine, void *all, size_t bytes) {
    mirror *peer = context;
    const int16_t voter[] = {1, 2};
    memcpy(all, mine, bytes);
    memcpy((char *)all + bytes, mine, bytes);
    if (bytes == sizeof voter + sizeof(int32_t) && memcmp(mine, voter, sizeof voter) == 0)
        memset(all, 0, sizeof *voter);
    if (peer->gathers++ == peer->damaged_gather)
        mutate_in_place(all, bytes, peer->seed);
    return 0;
}

static epf_status create_beside(mirror *peer) {
    epf_bootstrap bootstrap = {sizeof bootstrap, 1, 2, reflect, peer};
    epf_group_config config = {sizeof config,
                               .experts = 4,
                               .max_topk = 2,
                               .dtype = EPF_FLOAT32,
                               .hidden = 8,
                               .max_tokens = 1,
                               .transport = EPF_TRANSPORT_PEER_MEMORY};
    epf_group *group = NULL;
    epf_status status = epf_group_create(&config, &bootstrap, &group);
    CHECK((status == EPF_OK) == (group != NULL));
    epf_group_destroy(group);
    return status;
}

static void gathers_at_creation(void) {
    mirror whole = {.damaged_gather = -1};
    CHECK_OK(create_beside(&whole));
    int rounds = fuzz_rounds(5000), accepted = 0;
    for (int seed = 0; seed < rounds; seed++) {
        mirror peer = {.damaged_gather = seed % whole.gathers, .seed = (uint64_t)seed};
        accepted += is_sound(create_beside(&peer), seed);
    }
    CHECK_THAT(accepted > 0 && accepted < rounds, "%d of %d were accepted", accepted, rounds);
}

int main(int argc, char **argv) {
    static const test_case cases[] = {CASE(requests), CASE(verdicts), CASE(gathers_at_creation)};
    uint64_t id = 0;
    CHECK_OK(epf_random_id(&id));
    snprintf(socket_name, sizeof socket_name, "fuzz/%llx", (unsigned long long)id);
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
