"""DeepEP's tuning values and size hints.

Frameworks compute byte counts from the hints, pass them to `Buffer` and compare them later, so the
hints are DeepEP's numbers. Nothing is allocated from them.
"""

from dataclasses import dataclass

# DeepEP's node, and its room beside a row: token metadata, and 128 each of ids, weights and scales.
NODE_RANKS = 8
_ROW_EXTRA_BYTES = 8 + 128 * (8 + 4 + 4)
_ALIGNMENT = 128


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Config:
    """Only the size hints read these values."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        queues = self.num_sms // 2 * min(num_ranks, NODE_RANKS)
        counters = 4 * (2 * max(num_ranks // NODE_RANKS, 1) + 3)
        rows = self.num_max_nvl_chunked_recv_tokens * (hidden_bytes + _ROW_EXTRA_BYTES)
        return round_up(queues * (counters + rows), _ALIGNMENT)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        if num_ranks <= NODE_RANKS:
            return 0
        queues = 2 * (self.num_sms // 2) * (num_ranks // NODE_RANKS)
        counters = 4 * (2 * NODE_RANKS + 2)
        depth = round_up(
            self.num_max_rdma_chunked_recv_tokens, self.num_max_rdma_chunked_send_tokens
        )
        rows = depth * (hidden_bytes + _ROW_EXTRA_BYTES + 16)
        return round_up(queues * (counters + rows), _ALIGNMENT)


def low_latency_size_hint(max_tokens: int, hidden: int, experts: int) -> int:
    dispatched, combined = 16 + 2 * hidden, 2 * hidden + 4 * (hidden // 128)
    sending = max_tokens * max(dispatched, experts * combined)
    receiving = experts * max_tokens * max(dispatched, combined)
    total = 2 * (sending + receiving + round_up(4 * experts, _ALIGNMENT))
    return round_up(total + 1, _ALIGNMENT)


def elastic_size_hint(
    ranks: int, max_tokens: int, hidden: int, topk: int, fp8: bool, partial_sums: bool
) -> int:
    """V2's, for ranks of one NVLink domain."""
    topk = topk or 32
    data, scales = (hidden, round_up(hidden, 32) // 8) if fp8 else (2 * hidden, 0)
    dispatched = round_up(data, 32) + round_up(scales, 32) + round_up(12 * topk + 4, 32)
    combined = round_up(2 * hidden, 32) + round_up(8 * topk, 32)
    copies = min(ranks, topk) if partial_sums else topk
    return round_up(max_tokens * max(ranks * dispatched, copies * combined), 2 << 20)
