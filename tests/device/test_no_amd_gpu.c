// The shared library on HIP's real runtime, with every GPU hidden.
#include <epflow/epflow.h>

#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(void) {
    char name[32];
    epf_bootstrap bootstrap = {.size = sizeof bootstrap};
    epf_group_config config = {.size = sizeof config,
                               .backend = EPF_BACKEND_CUDA,
                               .experts = 2,
                               .max_topk = 1,
                               .dtype = EPF_BFLOAT16,
                               .hidden = 128};
    epf_group *group = NULL;
    snprintf(name, sizeof name, "no-amd-gpu-%d", (int)getpid());
    epf_status status = epf_bootstrap_open_local(name, 0, 1, 0, &bootstrap);
    if (status == EPF_OK)
        status = epf_group_create(&config, &bootstrap, &group);
    printf("%s: %s\n", epf_status_name(status), epf_last_error());
    return status != EPF_ERROR_UNAVAILABLE || !strstr(epf_last_error(), "no usable AMD GPU");
}
