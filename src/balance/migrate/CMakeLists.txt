epflow_sources(channel.c commit.c consensus.c create.c network_channel.c peer_channel.c
               requests.c reset.c rounds.c sweep.c tensors.c thread.c transfers.c
               CUDA gpu/kernels.cu)
