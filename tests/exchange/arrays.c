#include "arrays.h"

#include "core/dtype.h"
#include "reference/exchange.h"
#include "support/device.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define GUARD_BYTES 256
#define POOL_BYTES (INT64_C(512) << 20)

// On the emulator, the sanitizer then sees a kernel read past an array in the pool.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

static _Thread_local struct {
    char *memory;
    int64_t used, live;
} pool;

void array_pool_open(void) {
    if (me.way->shares_sms)
        pool.memory = device_alloc(me.way->backend, POOL_BYTES);
}

static void empty_pool(void) {
    ASAN_UNPOISON_MEMORY_REGION(pool.memory, (size_t)pool.used);
    pool.used = 0;
}

void array_pool_close(void) {
    empty_pool();
    if (pool.memory)
        device_free(me.way->backend, pool.memory);
    pool.memory = NULL;
}

static char *allocate(const array_set *set, const test_array *array) {
    void *block = NULL;
    if (array->form.in_arena) {
        CHECK_OK(epf_group_alloc(set->group, (size_t)array->block_bytes, &block));
    } else if (pool.memory) {
        block = pool.memory + pool.used;
        pool.used += epf_round_up(array->block_bytes, GUARD_BYTES) + GUARD_BYTES;
        pool.live++;
        CHECK_THAT(pool.used <= POOL_BYTES, "the pool has no room for %s", array->form.name);
        ASAN_POISON_MEMORY_REGION((char *)block + array->block_bytes, GUARD_BYTES);
    } else {
        block = device_alloc(me.way->backend, (size_t)array->block_bytes);
    }
    return block;
}

static void release(const array_set *set, const test_array *array) {
    if (array->form.in_arena)
        EXPECT_OK(epf_group_free(set->group, array->block));
    else if (!pool.memory)
        device_free(me.way->backend, array->block);
    else if (--pool.live == 0)
        empty_pool();
}

// As a float it is NaN, which spoils any sum that it gets into; as an integer it is not -1.
static int junk_of(const test_array *array) {
    return epf_dtype_is_float(array->form.dtype) ? 0xff : 0xa5;
}

int64_t bytes_of(epf_dtype dtype) {
    int64_t bytes = epf_dtype_bytes(dtype);
    CHECK(bytes > 0);
    return bytes;
}

static int64_t element_bytes(const test_array *array) {
    return bytes_of(array->form.dtype);
}

test_array *array_add(array_set *set, array_form form) {
    CHECK(set->next < MOST_ARRAYS);
    test_array *array = &set->arrays[set->next];
    test_array earlier = *array;
    *array = (test_array){.form = form, .stride = form.columns + form.padding};
    int64_t elements = form.rows ? form.rows * array->stride - form.padding : 0;
    array->front_bytes = GUARD_BYTES + form.offset * element_bytes(array);
    // An input ends with its block, so that a sanitizer sees a read past it.
    array->block_bytes = array->front_bytes + elements * element_bytes(array) +
                         (form.role == ARRAY_INPUT ? 0 : GUARD_BYTES);
    if (set->next++ < set->count) {
        CHECK_THAT(earlier.block_bytes == array->block_bytes, "%s changed its size", form.name);
        array->block = earlier.block;
        array->block_image = earlier.block_image;
    } else {
        set->count++;
        array->block = allocate(set, array);
        array->block_image = device_alloc(EPF_BACKEND_CPU, (size_t)array->block_bytes);
    }
    memset(array->block_image, junk_of(array), (size_t)array->block_bytes);
    array->data = form.rows && form.columns ? array->block + array->front_bytes : NULL;
    array->image = array->block_image + array->front_bytes;
    return array;
}

void *array_data(const test_array *array) {
    return array ? array->data : NULL;
}

int64_t array_stride(const test_array *array) {
    return array && array->form.padding ? array->stride : 0;
}

void *array_image(const test_array *array, int64_t row) {
    return array ? array->image + row * array->stride * element_bytes(array) : NULL;
}

void array_want_zeros(test_array *array) {
    for (int64_t row = 0; array && row < array->form.rows; row++)
        memset(array_image(array, row), 0, (size_t)(array->form.columns * element_bytes(array)));
    if (array)
        array->form.role = ARRAY_OUTPUT;
}

void array_want_anything(test_array *array) {
    if (array)
        array->form.role = ARRAY_SCRATCH;
}

void array_drop_last_row(test_array *array) {
    memset(array_image(array, --array->form.rows), junk_of(array),
           (size_t)(array->form.columns * element_bytes(array)));
}

void *array_fetch(const test_array *array) {
    size_t bytes = (size_t)(array->block_bytes - array->front_bytes);
    void *copy = device_alloc(EPF_BACKEND_CPU, bytes);
    device_copy(me.way->backend, copy, array->block + array->front_bytes, bytes, me.stream);
    return copy;
}

void array_set_upload(const array_set *set, array_role role) {
    for (const test_array *array = set->arrays; array < set->arrays + set->count; array++) {
        size_t bytes = (size_t)array->block_bytes;
        if (array->form.role < role)
            continue;
        // A fill on the GPU is a kernel, whose first launch would wait for peers' kernels.
        char *junk = array->form.role == ARRAY_INPUT
                         ? NULL
                         : memset(device_alloc(EPF_BACKEND_CPU, bytes), junk_of(array), bytes);
        device_copy(me.way->backend, array->block, junk ? junk : array->block_image, bytes,
                    me.stream);
        free(junk);
    }
}

static bool is_element(const test_array *array, int64_t index) {
    return index >= 0 && index < array->form.rows * array->stride &&
           index % array->stride < array->form.columns;
}

static bool is_acceptable(const test_array *array, const char *got, int64_t index) {
    if (!is_element(array, index))
        return false;
    if (!array->inexact && !(array->any_nan && array->form.dtype == EPF_FLOAT32))
        return false;
    float value = epf_load_float(got, array->form.dtype, index);
    float wanted = epf_load_float(array->image, array->form.dtype, index);
    if (array->inexact)
        return fabsf(value - wanted) <= array->absolute + array->relative * fabsf(wanted);
    return isnan(value) && isnan(wanted);
}

static void describe_element(const test_array *array, const char *data, int64_t index, char *text,
                             size_t size) {
    epf_dtype dtype = array->form.dtype;
    const char *element = data + index * element_bytes(array);
    uint64_t bits = 0;
    uint64_t junk = 0;
    memcpy(&bits, element, (size_t)element_bytes(array));
    memset(&junk, junk_of(array), (size_t)element_bytes(array));
    if (bits == junk)
        snprintf(text, size, "junk (0x%" PRIx64 ")", bits);
    else if (epf_dtype_is_float(dtype))
        snprintf(text, size, "%g (0x%" PRIx64 ")", epf_load_float(element, dtype, 0), bits);
    else if (epf_dtype_is_id(dtype))
        snprintf(text, size, "%" PRId64, epf_load_id(element, dtype, 0));
    else
        snprintf(text, size, "0x%02" PRIx64, bits);
}

static void report_difference(const test_array *array, const char *got, int64_t first, int64_t last,
                              int64_t count) {
    char value[48];
    char wanted[48];
    describe_element(array, got, first, value, sizeof value);
    describe_element(array, array->image, first, wanted, sizeof wanted);
    int64_t stride = epf_max(array->stride, 1);
    report_failure(
        __FILE__, __LINE__,
        "%s[%" PRId64 "][%" PRId64 "]%s is %s, not %s; %" PRId64 " differ, the last at [%" PRId64
        "][%" PRId64 "] (%s, %" PRId64 " x %" PRId64 ", stride %" PRId64 ", offset %" PRId64 "%s)",
        array->form.name, first / stride, first % stride,
        is_element(array, first) ? "" : ", a guard,", value, wanted, count, last / stride,
        last % stride, epf_dtype_name(array->form.dtype), array->form.rows, array->form.columns,
        array->stride, array->form.offset, array->form.in_arena ? ", in the arena" : "");
}

static bool compare(const test_array *array, const char *block) {
    const char *got = block + array->front_bytes;
    int64_t bytes = element_bytes(array);
    int64_t first = 0;
    int64_t last = 0;
    int64_t count = 0;
    for (int64_t index = -array->front_bytes / bytes;
         index < (array->block_bytes - array->front_bytes) / bytes; index++) {
        if (memcmp(got + index * bytes, array->image + index * bytes, (size_t)bytes) == 0 ||
            is_acceptable(array, got, index))
            continue;
        first = count++ ? first : index;
        last = index;
    }
    if (count)
        report_difference(array, got, first, last, count);
    return count == 0;
}

static bool verify(const test_array *array) {
    size_t bytes = (size_t)array->block_bytes;
    char *block = device_alloc(EPF_BACKEND_CPU, bytes);
    device_copy(me.way->backend, block, array->block, bytes, me.stream);
    for (int64_t row = 0; array->form.role == ARRAY_SCRATCH && row < array->form.rows; row++) {
        const char *wanted = array_image(array, row);
        memcpy(block + (wanted - array->block_image), wanted,
               (size_t)(array->form.columns * element_bytes(array)));
    }
    bool right = memcmp(block, array->block_image, bytes) == 0 || compare(array, block);
    free(block);
    return right;
}

bool array_set_verify(const array_set *set, array_role role) {
    bool right = true;
    for (const test_array *array = set->arrays; array < set->arrays + set->count; array++)
        if (array->form.role >= role)
            right &= verify(array);
    return right;
}

void array_set_free(array_set *set) {
    for (const test_array *array = set->arrays; array < set->arrays + set->count; array++) {
        release(set, array);
        free(array->block_image);
    }
    set->count = set->next = 0;
}
