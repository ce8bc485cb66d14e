// The clock behind deadlines. s_memrealtime counts at a fixed rate, whatever the GPU's own clock
// does: 100 MHz on gfx942 and gfx950, as RCCL's archinfo.cc has it. The runtime is asked to agree.
#ifndef EPF_DEVICE_HIP_CLOCK_H
#define EPF_DEVICE_HIP_CLOCK_H

#define EPF_HIP_CLOCK_KHZ 100000

#endif
