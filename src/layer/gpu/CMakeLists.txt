epflow_sources(CUDA combine_send.cu dispatch_receive.cu fused.c preload.c)
