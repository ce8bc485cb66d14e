// The frame of the exchange's suite. A case is a function that every rank runs; a way says how
// those ranks come to run. A failed expectation is reported and the rank carries on, so that its
// peers are not left waiting and later cases still run.
#ifndef EPF_TESTS_EXCHANGE_HARNESS_H
#define EPF_TESTS_EXCHANGE_HARNESS_H

#include "check.h"
#include "group/comm.h"

#include <epflow/backward.h>

#include <stdatomic.h>

#define MOST_TEST_RANKS 300
#define TEXT_BYTES 768

// ---- ways.c ----

// One of the processes that a launcher such as mpirun has started.
typedef struct launched_worker {
    int number, workers;
    int leader; // the first one's process id
    void (*leave)(void);
} launched_worker;

typedef struct test_way {
    const char *name;
    epf_backend backend;
    int processes; // each is one rank; 0: the ranks are threads of one process
    // All ranks share one stream, on which every send half precedes every receive half. No kernel
    // ever waits, so tools that run kernels one at a time can follow.
    bool lockstep;
    bool shares_sms; // ranks' kernels must fit on one GPU together
    int effort;      // percent of the cases' nominal repetitions
    double deadline; // seconds, for waits that should succeed
    // How ranks bootstrap.
    epf_status (*open_bootstrap)(const char *name, int32_t rank, int32_t ranks,
                                 double timeout_seconds, epf_bootstrap *bootstrap);
    void (*close_bootstrap)(epf_bootstrap *bootstrap);
    // Optional: a last word on each group's config, such as its transport or device.
    void (*configure)(epf_group_config *config, int rank);
    // Between nodes, which each group then draws at random. 0: all ranks share memory.
    epf_transport transport;
    bool pads; // messages, as under graph capture
    bool low_latency_only;
    bool gpu_initiated;     // the kernels drive the network
    bool keeps_peers;       // a worker runs with no other count of ranks than its first
    const char *leaves_out; // names of cases, each with a space on both sides
    // Optional: comes first in each worker.
    void (*set_up)(int worker);
    // In place of the supervisor and its forks.
    launched_worker (*join_launch)(void);
} test_way;

extern const test_way ways[];
extern const size_t way_count;

// ---- cases_*.c ----

enum case_traits {
    LOW_LATENCY = 1,     // runs with me.regime set to it
    HIGH_THROUGHPUT = 2, // likewise
    EACH_REGIME = LOW_LATENCY | HIGH_THROUGHPUT,
    WHOLE_CALLS = 4,    // makes calls that have no halves, or that wait: not in lockstep
    NETWORK = 16,       // only for a way that has one
    PEER_MEMORY = 32,   // only for a way that has none
    GPU_INITIATED = 64, // only for a way whose kernels drive its network
    OWN_RANKS = 128, // is written for its counts of ranks or its nodes, so `nodes=` leaves it out
    ONE_WAY = 8      // the way makes no difference, so only the back end's first one runs it
};

typedef struct exchange_case {
    const char *name;
    void (*run)(void);
    unsigned traits;
    int ranks[8]; // it runs once for each count; 0 ends the list
} exchange_case;

#define EXCHANGE_CASE(function, traits, ...)                                                       \
    {                                                                                              \
#function, function, traits, {                                                             \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    }

// Each ends with an entry that has no name.
extern const exchange_case random_cases[], edge_cases[], order_cases[], size_cases[],
    backward_cases[], fault_cases[], argument_cases[], node_cases[], link_cases[], lean_cases[];

// ---- member.c ----

// Memory that the supervisor shares with all ranks. The counters guard no other data; the
// supervisor reads `doing` only after the ranks have ended.
typedef struct shared_status {
    atomic_int job;       // the one under way
    atomic_int heartbeat; // ranks add to it as they make progress
    atomic_int failures;  // of the job under way
    char doing[MOST_TEST_RANKS][TEXT_BYTES];
} shared_status;

typedef struct member {
    const test_way *way;
    const char *job; // the way, case, regime and rank count, as the command line would give them
    shared_status *shared;
    int rank, ranks;
    const char *nodes; // a digit for each rank; empty if each group draws its own
    epf_regime regime;
    uint64_t random; // the same sequence on every rank, as long as all draw alike
    double effort, deadline;
    epf_bootstrap bootstrap;
    epf_stream stream;
    int fresh_failures, failed_rounds;
    bool broken; // a sticky error came that no one expected
} member;

// The calling thread's rank.
extern _Thread_local member me;

// `nominal` repetitions, scaled by the way's and the command line's effort; at least 1.
int64_t repetitions(int64_t nominal);

// From me.random.
int64_t draw(int64_t low, int64_t high);
bool one_in(int count);
#define DRAW_FROM(...)                                                                             \
    ((const int64_t[]){__VA_ARGS__})[draw(0, (int64_t)EPF_COUNT_OF(((int64_t[]){__VA_ARGS__})) - 1)]

// Collective.
void barrier(void);
// A barrier after which no rank has work on its stream.
void quiesce(void);
int64_t sum_over_ranks(int64_t value);
// Collective: whether another round of a case is worth running, after the failures so far.
bool worth_going_on(void);

void pause_for(double seconds);

// Whether a group keeps giving this error.
static inline bool is_lasting(epf_status status) {
    return status >= EPF_ERROR_SYSTEM && status <= EPF_ERROR_MISMATCH;
}

// Names what the rank is doing, for the report of a failure or a crash.
__attribute__((format(printf, 1, 2))) void doing(const char *format, ...);

__attribute__((format(printf, 3, 4))) void report_failure(const char *file, int line,
                                                          const char *format, ...);
void expect_status(const char *file, int line, const char *what, epf_status got,
                   const char *message, epf_status wanted, const char *words);

#define EXPECT_THAT(condition, ...)                                                                \
    ((condition) ? (void)0 : report_failure(__FILE__, __LINE__, __VA_ARGS__))
#define EXPECT(condition) EXPECT_THAT(condition, "%s", #condition)
// The call returns `status`, with `words` (optional) in its message.
#define EXPECT_RETURNS(call, status, words)                                                        \
    expect_status(__FILE__, __LINE__, #call, (call), NULL, (status), (words))
#define EXPECT_OK(call) EXPECT_RETURNS(call, EPF_OK, NULL)

// ---- team.c ----

// A group, and the errors of its calls.
typedef struct test_team {
    epf_group *group;
    epf_group_config config;
    epf_group_info info;
    int32_t nodes[MOST_TEST_RANKS];
    epf_status first_error;
    char message[TEXT_BYTES];
} test_team;

// Room for most cases, in both regimes.
epf_group_config usual_config(void);

// Collective. Fills in what the way decides, and deals the ranks out to `config.node` nodes. Ends
// the job if the group cannot be made.
void team_open(test_team *team, epf_group_config config);
// The same, with each rank's node given, and numbered as the group will number them.
void team_open_on(test_team *team, epf_group_config config, const int32_t *nodes);
void team_close(test_team *team);
void team_reset(test_team *team);
// What team_open would create.
epf_group_config completed_config(epf_group_config config);

// Keeps a call's error for team_settle. The CPU returns what CUDA reports later.
void team_note(test_team *team, epf_status status);
// Waits for the stream, and gives the first error since the last time; `message` holds its text.
epf_status team_settle(test_team *team);

// Collective: settles, and gives what this rank has counted since the last time.
epf_traffic team_take_traffic(test_team *team);

void expect_settled(const char *file, int line, test_team *team, epf_status wanted,
                    const char *words);
#define EXPECT_SETTLED(team, status, words) expect_settled(__FILE__, __LINE__, team, status, words)

#endif
