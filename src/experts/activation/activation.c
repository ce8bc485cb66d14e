// Checks a call of the activation alone, and picks the back end.
#include "experts/activation/activation.h"

#include "core/arrays.h"
#include "core/overlap.h"
#include "device/device.h"

static epf_status read_function(const epf_experts *experts, epf_activation_pass *pass) {
    EPF_TRY(epf_require_backend(experts->backend));
    EPF_TRY(epf_require_range("experts.intermediate", experts->intermediate, 0, INT32_MAX));
    // The products' rules for sizes and dtypes do not apply, so the rest is read with sizes that
    // meet them.
    epf_experts smallest = *experts;
    smallest.backend = EPF_BACKEND_CPU, smallest.format = EPF_WEIGHTS_PLAIN;
    smallest.count = smallest.hidden = smallest.intermediate = 1;
    epf_backend backend;
    epf_ffn ffn;
    EPF_TRY(epf_read_experts(&smallest, &backend, &ffn));
    *pass = (epf_activation_pass){.dtype = ffn.dtype,
                                  .gated = ffn.gated,
                                  .interleaved = ffn.interleaved,
                                  .gating = ffn.gating,
                                  .width = experts->intermediate};
    return EPF_OK;
}

static epf_status add_array(epf_regions *regions, const char *name, unsigned use, const void *data,
                            int64_t columns, const epf_activation_pass *pass) {
    int element_bytes = epf_dtype_bytes(pass->dtype);
    int64_t stride = 0;
    EPF_TRY(epf_read_matrix(name, data, pass->args.rows, columns, element_bytes, &stride));
    epf_add_vector(regions, name, use, data, pass->args.rows * columns, element_bytes);
    return EPF_OK;
}

static epf_status check_arrays(const epf_activation_pass *pass) {
    const epf_activation_args *args = &pass->args;
    int64_t inputs = (1 + pass->gated) * pass->width;
    epf_regions regions;
    regions.count = 0;
    EPF_REQUIRE(args->end, "end is NULL");
    EPF_TRY(epf_check_alignment("end", args->end, EPF_INT32));
    epf_add_vector(&regions, "end", EPF_INPUT, args->end, 1, sizeof *args->end);
    EPF_TRY(add_array(&regions, "input", EPF_INPUT, args->input, inputs, pass));
    if (args->grad)
        EPF_TRY(add_array(&regions, "grad", EPF_INPUT, args->grad, pass->width, pass));
    EPF_TRY(add_array(&regions, "output", EPF_OUTPUT, args->output,
                      args->grad ? inputs : pass->width, pass));
    return epf_require_apart(&regions);
}

epf_status epf_activate(const epf_experts *experts, const epf_activation_args *args,
                        epf_stream stream) {
    epf_activation_pass pass;
    EPF_TRY(read_function(experts, &pass));
    EPF_TRY(epf_require_range("rows", args->rows, 0, INT32_MAX));
    EPF_TRY(epf_require_range("threads", args->threads, 0, INT32_MAX));
    if (args->rows == 0 || pass.width == 0)
        return EPF_OK;
    pass.args = *args;
    EPF_TRY(check_arrays(&pass));
    if (EPF_IS_GPU(experts->backend))
        return epf_activate_gpu(&pass, stream);
    epf_activate_cpu(&pass);
    return EPF_OK;
}
