// RCCL has NCCL's interface under another name.
#include <rccl/rccl.h>
