// `epflow-bench exchange` on drawn routing.
#include "command.h"

#include "core/common.h"

#include <math.h>
#include <string.h>

// Odd sizes, with a short last FP8 block.
#define SHAPE "--ranks 3 --experts 10 --topk 3 --hidden 200 --window-mb 2 --milliseconds 1 "
#define NODES_SHAPE                                                                                \
    "--ranks 4 --nodes 2 --experts 4 --topk 4 --hidden 64 --tokens 10 --window-mb 2 "              \
    "--milliseconds 1"

static void low_latency_in_every_form(void) {
    static const char *const forms[] = {
        "",
        "--dtype fp8",
        "--dtype fp8 --layout packed --way lockstep",
        "--layout token --way concurrent",
        "--reduce invariant --buffers arena",
        "--dtype fp8 --in-place --combine-dtype fp8",
        "--in-place --layout packed --way replay --buffers arena",
        "--dtype fp8 --one-launch --way replay --combine-dtype fp8 --hidden 144",
    };
    for (size_t form = 0; form < EPF_COUNT_OF(forms); form++) {
        bench_run run = measure(1, SHAPE "--tokens 9 %s", forms[form]);
        CHECK(field(run.line[0], "remote_read_bytes") == 0);
    }
}

// Every token chooses both ranks, and reads one result from the other.
static void results_in_place_are_read_from_the_peers(void) {
    static const char *const forms[] = {"--way lockstep", "--way replay --dtype fp8"};
    for (size_t form = 0; form < EPF_COUNT_OF(forms); form++) {
        bench_run run = measure(1,
                                "--ranks 2 --experts 2 --topk 2 --hidden 256 --tokens 5 "
                                "--milliseconds 1 --in-place %s",
                                forms[form]);
        CHECK(field(run.line[0], "remote_read_bytes") == 2 * 5 * 512);
    }
}

static void high_throughput_in_every_form(void) {
    static const char *const forms[] = {
        "",
        "--dtype fp8",
        "--dtype fp8 --quantize --layout padded",
        "--dtype fp8 --buffers ordinary --plain-copies",
        "--layout packed --sms 2",
        "--layout packed --reduce invariant --buffers ordinary",
    };
    for (size_t form = 0; form < EPF_COUNT_OF(forms); form++) {
        bench_run run = measure(1, SHAPE "--mode ht --tokens 400 %s", forms[form]);
        CHECK(field(run.line[0], "window_bytes") <= 2e6);
    }
}

static void a_list_of_token_counts(void) {
    bench_run run = measure(3, SHAPE "--tokens 0,1,130");
    CHECK(field(run.line[0], "tokens") == 0 && field(run.line[0], "link_rows") == 0);
    CHECK(field(run.line[1], "tokens") == 1 && field(run.line[1], "max_tokens") == 128);
    CHECK(field(run.line[2], "tokens") == 130 && field(run.line[2], "max_tokens") == 130);
}

// Every token chooses all four experts, so the counts follow from the shape alone.
static void floor_and_traffic_follow_from_the_shape(void) {
    bench_run run = measure(1, "--ranks 2 --experts 4 --topk 4 --hidden 1024 --tokens 100 "
                               "--dtype fp8 --way lockstep --milliseconds 1");
    const char *object = run.line[0];
    double bf16_row = 2048;
    double fp8_row = 1024 + 8 * 4;
    double bytes_a_rank = 100 * (bf16_row + 4 * fp8_row + 4 * bf16_row + bf16_row);
    double floor_us = bytes_a_rank / (field(object, "copy_gb_per_s") * 1e3);
    CHECK(fabs(field(object, "floor_us") / floor_us - 1) < 0.01);
    CHECK(field(object, "min_link_rows") == 200);
    CHECK(field(object, "link_bytes") >= 200 * (fp8_row + bf16_row));
    CHECK(field(object, "dispatch_send_us") > 0 && field(object, "dispatch_receive_us") > 0);
    CHECK(field(object, "combine_send_us") > 0 && field(object, "combine_receive_us") > 0);
}

// Every token chooses all experts, so the ranks send equal shares of the bytes.
static void link_on_a_gpu_only(void) {
    const char *arguments = "--ranks 4 --experts 4 --topk 4 --hidden 1024 --tokens 100 "
                            "--dtype fp8 --milliseconds 1 --link pcie";
    if (test_backend != EPF_BACKEND_CUDA) {
        check_refusal("--link pcie needs --backend cuda", "%s", arguments);
        return;
    }
    const char *object = measure(1, "%s", arguments).line[0];
    CHECK(field(object, "sent_bytes") * 4 == field(object, "link_bytes"));
    check_link(object, "round_trip_us");
}

// With every expert chosen, a token goes to 2 ranks of the other node, through 1 relay.
static void network_rows_are_the_fewest(void) {
    for (int relays = 0; relays < 2; relays++) {
        bench_run run = run_exchange(relays ? "--json --backend cpu --mode ht " NODES_SHAPE
                                            : "--json --backend cpu " NODES_SHAPE);
        CHECK(run.status == 0 && field(run.line[0], "network_rows") == (relays ? 40 : 80));
        CHECK(field(run.line[0], "min_network_rows") == field(run.line[0], "network_rows"));
    }
    check_refusal("--nodes is 4", SHAPE "--nodes 4");
}

static void from_logits_to_output(void) {
    bench_run run = measure(3, "--ranks 3 --hidden 200 --milliseconds 1 --gate deepseek-v3 "
                               "--dtype fp8 --tokens 0,1,40");
    CHECK(field(run.line[2], "experts") == 288 && field(run.line[2], "layer_us") > 0);
    check_refusal("'other' is no rule", "--gate other");
    check_refusal("--gate gives the experts", "--gate qwen3 --topk 2");
    check_refusal("--gate needs --mode ll", "--gate qwen3 --mode ht");
}

static void prints_a_table(void) {
    bench_run run = run_exchange(SHAPE "--tokens 4");
    CHECK(run.status == 0 && run.lines == 2);
    CHECK(strstr(run.line[0], "dispatch_us") && strstr(run.line[1], "true"));
}

static void refuses_bad_options(void) {
    check_refusal("--ranks is '0'", "--ranks 0");
    check_refusal("--tokens is '1,,2'", "--tokens 1,,2");
    check_refusal("--tokens is '-1'", "--tokens -1");
    check_refusal("one of bf16|fp8", "--dtype fp4");
    check_refusal("--topk is 8", "--experts 4");
    check_refusal("--max-tokens is 4", SHAPE "--tokens 5 --max-tokens 4");
    check_refusal("needs --mode ll", "--mode ht --way lockstep");
    check_refusal("needs --mode ll", "--mode ht --in-place");
    check_refusal("needs --mode ll", "--mode ht --combine-dtype fp8");
    check_refusal("--gate needs --way", "--gate qwen3 --way replay");
    check_refusal("--ranks 2 or more", "--backend cuda --link pcie --ranks 1");
    check_refusal("--link pcie needs --mode ll", "--backend cuda --link pcie --mode ht");
    check_refusal("--way lockstep", "--backend cuda --link pcie --way concurrent");
    check_refusal("no --gate", "--backend cuda --link pcie --gate qwen3");
    check_refusal("needs --dtype fp8", "--mode ht --quantize");
    check_refusal("needs --layout", "--mode ht --reduce invariant");
    check_refusal("leave out --tokens", "--trace x.npy --tokens 4");
    check_refusal("No such file", "--trace /nonexistent.npy");
    check_refusal("not a .npy file", "--trace '%s'", bench_path());
    check_refusal("as expert loads", "--loads /nonexistent.json");
}

int main(int argc, char **argv) {
    static const test_case cases[] = {
        CASE(low_latency_in_every_form),
        CASE(high_throughput_in_every_form),
        CASE(results_in_place_are_read_from_the_peers),
        CASE(a_list_of_token_counts),
        CASE(floor_and_traffic_follow_from_the_shape),
        CASE(network_rows_are_the_fewest),
        CASE(prints_a_table),
        CASE(refuses_bad_options),
        CASE(from_logits_to_output),
        CASE(link_on_a_gpu_only),
    };
    return run_cases(argc, argv, cases, EPF_COUNT_OF(cases));
}
