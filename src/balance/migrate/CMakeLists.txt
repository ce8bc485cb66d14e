epflow_sources(commit.c control.c create.c host.c letters.c network_courier.c reset.c rounds.c
               shared_courier.c sweep.c tensors.c thread.c transfers.c
               CUDA gpu/device.c gpu/kernels.cu)
