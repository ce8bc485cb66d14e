epflow_sources(channel.c commit.c consensus.c cpu.c create.c network_channel.c peer_channel.c
               requests.c reset.c rounds.c sweep.c tensors.c thread.c transfers.c
               CUDA gpu/backend.c gpu/kernels.cu)
