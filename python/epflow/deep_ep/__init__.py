"""DeepEP's interfaces on epflow's exchange. docs/deepep.md says what differs."""

import torch

from . import utils
from ._elastic_handle import EPHandle
from .buffer import Buffer
from .config import Config
from .elastic import ElasticBuffer, get_logical_domain_size, get_physical_domain_size
from .hybrid import HybridEPBuffer
from .utils import EventHandle, EventOverlap

# The release of DeepEP whose interface this follows.
__version__ = "2.1.0+epflow"
# Calls take int32 ids too, and give back the dtype that they were given.
topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
    "utils",
]
