// Damaged messages from a peer, as another version or a faulty all-gather would send, end in a
// status of the API with a message. The peer is a mock, on a socket that only this test names.
#include "check.h"
#include "comm/rendezvous.h"
#include "comm/socket.h"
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
static void send_sample(int link, const sample *bytes_to_send) {
    (void)epf_socket_send(link, bytes_to_send->bytes, bytes_to_send->length, deadline());
    shutdown(link, SHUT_WR);
}

static epf_status join_and_gather(epf_rendezvous *rendezvous, int32_t all[2]) {
    epf_status status = epf_rendezvous_join(rendezvous, false);
    if (status == EPF_OK)
        status = epf_rendezvous_gather(rendezvous, &(int32_t){0}, all, sizeof *all);
    epf_rendezvous_close(rendezvous);
    return status;
}

typedef epf_status (*hearer)(const sample *bytes_to_send, int32_t all[2]);

static int count_accepted(hearer hear, const sample *original, int rounds) {
    int accepted = 0;
    for (int seed = 0; seed < rounds; seed++) {
        int32_t all[2];
        sample bytes_to_send = *original;
        mutate(&bytes_to_send, (uint64_t)seed);
        accepted += is_sound(hear(&bytes_to_send, all), seed);
    }
    return accepted;
}

// ---- The built-in bootstrap's root ----

// All that will ever come has come before the root polls, so it needs no time to wait.
static epf_status receive_as_root(const sample *bytes_to_send, int32_t all[2]) {
    epf_rendezvous *rendezvous = NULL;
    int link = -1;
    CHECK_OK(epf_rendezvous_create(socket_name, 0, 2, 1, &rendezvous));
    CHECK_OK(epf_socket_open(&link));
    CHECK_OK(epf_socket_connect(link, socket_name, false, deadline()));
    send_sample(link, bytes_to_send);
    epf_status status = join_and_gather(rendezvous, all);
    epf_close(&link);
    return status;
}

static void append_request(sample *bytes_to_send, uint64_t bytes) {
    sample_append(bytes_to_send, "\1", 1);
    sample_append(bytes_to_send, (int32_t[]){1, 2}, 2 * sizeof(int32_t));
    sample_append(bytes_to_send, &bytes, sizeof bytes);
}

static void requests(void) {
    sample bytes_to_send = {0};
    append_request(&bytes_to_send, 0);
    size_t second = bytes_to_send.length;
    append_request(&bytes_to_send, sizeof(int32_t));
    size_t payload = bytes_to_send.length;
    sample_append(&bytes_to_send, &(int32_t){PAYLOAD}, sizeof(int32_t));
    int32_t all[2] = {0};
    CHECK_OK(receive_as_root(&bytes_to_send, all));
    CHECK(all[1] == PAYLOAD);

    for (size_t at = second; at < payload; at++) {
        sample damaged = bytes_to_send;
        damaged.bytes[at] ^= 0x40;
        CHECK_FAILS(receive_as_root(&damaged, all), EPF_ERROR_MISMATCH, "rank 1");
    }
    int rounds = fuzz_rounds(5000),
        accepted = count_accepted(receive_as_root, &bytes_to_send, rounds);
    CHECK_THAT(accepted > 0 && accepted < rounds, "%d of %d were accepted", accepted, rounds);
}

// ---- A leaf ----

typedef struct mock_root {
    int listener, link;
    const sample *bytes_to_send;
} mock_root;

static void *answer_leaf(void *argument) {
    mock_root *root = argument;
    CHECK_OK(epf_socket_poll(&(struct pollfd){root->listener, POLLIN, 0}, 1, deadline()));
    CHECK_OK(epf_socket_accept(root->listener, &root->link));
    send_sample(root->link, root->bytes_to_send);
    return NULL;
}

static epf_status receive_as_leaf(const sample *bytes_to_send, int32_t all[2]) {
    mock_root root = {-1, -1, bytes_to_send};
    epf_rendezvous *rendezvous = NULL;
    pthread_t thread;
    CHECK_OK(epf_socket_open(&root.listener));
    CHECK_OK(epf_socket_listen(root.listener, socket_name));
    CHECK_OK(epf_rendezvous_create(socket_name, 1, 2, PATIENCE_NS, &rendezvous));
    CHECK(pthread_create(&thread, NULL, answer_leaf, &root) == 0);
    epf_status status = join_and_gather(rendezvous, all);
    CHECK(pthread_join(thread, NULL) == 0);
    epf_close(&root.link);
    epf_close(&root.listener);
    return status;
}

static void verdicts(void) {
    sample success = {0}, failure = {0};
    sample_append(&success, (int32_t[]){EPF_OK, 0, EPF_OK, 0, PAYLOAD, 0}, 6 * sizeof(int32_t));
    sample_append(&failure, (int32_t[]){EPF_OK, 0, EPF_ERROR_TIMEOUT, 4}, 4 * sizeof(int32_t));
    sample_append(&failure, "late", 4);
    int32_t all[2] = {0};
    CHECK_OK(receive_as_leaf(&success, all));
    CHECK(all[0] == PAYLOAD);
    CHECK_FAILS(receive_as_leaf(&failure, all), EPF_ERROR_TIMEOUT, "late");

    int rounds = fuzz_rounds(1000);
    int accepted = count_accepted(receive_as_leaf, &success, rounds) +
                   count_accepted(receive_as_leaf, &failure, rounds);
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
