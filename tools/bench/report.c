#include "bench/bench.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_FIELDS 56

typedef struct field {
    const char *name;
    char value[256];
    bool quoted;
} field;

bool report_as_json;

static field fields[MAX_FIELDS];
static int field_count;
// The heading in force: a row with other names, or too wide a value, starts a new table.
static const char *column_names[MAX_FIELDS + 1];
static int column_widths[MAX_FIELDS];

static field *add_field(const char *name, bool quoted) {
    if (field_count == MAX_FIELDS)
        bench_fail("a result has more than %d fields", MAX_FIELDS);
    fields[field_count] = (field){.name = name, .quoted = quoted};
    return &fields[field_count++];
}

void report_text(const char *name, const char *value) {
    snprintf(add_field(name, true)->value, sizeof fields->value, "%s", value);
}

void report_count(const char *name, int64_t value) {
    snprintf(add_field(name, false)->value, sizeof fields->value, "%" PRId64, value);
}

void report_number(const char *name, double value) {
    char *text = add_field(name, false)->value;
    if (isfinite(value))
        snprintf(text, sizeof fields->value, "%.*f", fabs(value) < 10 ? 4 : 2, value);
    else
        snprintf(text, sizeof fields->value, "null");
}

void report_truth(const char *name, bool value) {
    snprintf(add_field(name, false)->value, sizeof fields->value, "%s", value ? "true" : "false");
}

static void print_object(void) {
    for (int at = 0; at < field_count; at++) {
        const char *quote = fields[at].quoted ? "\"" : "";
        printf("%s\"%s\": %s", at ? ", " : "{", fields[at].name, quote);
        for (const char *letter = fields[at].value; *letter; letter++) {
            if (*letter == '"' || *letter == '\\' || (unsigned char)*letter < ' ')
                printf("\\u%04x", (unsigned)*letter);
            else
                putchar(*letter);
        }
        printf("%s", quote);
    }
    puts("}");
}

static bool row_fits_heading(void) {
    for (int at = 0; at < field_count; at++)
        if (!column_names[at] || strcmp(column_names[at], fields[at].name) != 0 ||
            (int)strlen(fields[at].value) > column_widths[at] + 1)
            return false;
    return !column_names[field_count];
}

static void print_row(void) {
    if (!row_fits_heading()) {
        for (int at = 0; at < field_count; at++) {
            size_t name = strlen(fields[at].name);
            size_t value = strlen(fields[at].value);
            column_names[at] = fields[at].name;
            column_widths[at] = (int)(name > value ? name : value);
            printf("%*s", column_widths[at] + 2, column_names[at]);
        }
        column_names[field_count] = NULL;
        putchar('\n');
    }
    for (int at = 0; at < field_count; at++)
        printf("%*s", column_widths[at] + 2, fields[at].value);
    putchar('\n');
}

void report_end(void) {
    if (report_as_json)
        print_object();
    else
        print_row();
    fflush(stdout);
    field_count = 0;
}

void bench_fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("epflow-bench: ", stderr);
    vfprintf(stderr, format, arguments); // NOLINT(clang-analyzer-valist.Uninitialized)
    fputc('\n', stderr);
    va_end(arguments);
    exit(1);
}

void bench_require(epf_status status) {
    if (status != EPF_OK)
        bench_fail("%s: %s", epf_status_name(status), epf_last_error());
}
