# The C extension, built from python/native. An array is a tensor or a NumPy array.
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

_Array: TypeAlias = Any

def version() -> str: ...
def cpu_isa() -> str: ...
def transports() -> list[tuple[str, str | None]]: ...
def uses_hip() -> bool: ...
def cuda_devices() -> list[tuple[str, str, int, int]]: ...
def gate(
    logits: _Array,
    weights: _Array,
    ids: _Array,
    bias: _Array | None,
    expert_scale: _Array | None,
    ids_given: bool,
    k: int,
    score: str,
    groups: int,
    keep_groups: int,
    group_score: str,
    renormalize: bool,
    epsilon: float,
    min_sum: float,
    scale: float,
    /,
) -> None: ...
def activate(
    input: _Array,
    grad: _Array | None,
    offsets: _Array,
    out: _Array,
    activation: str,
    alpha: float,
    limit: float,
    up_offset: float,
    interleaved: bool,
    threads: int,
    /,
) -> None: ...
def feed_forward(
    rows: _Array,
    offsets: _Array,
    out: _Array,
    gate_up: _Array,
    down: _Array,
    gate_up_scales: _Array | None,
    down_scales: _Array | None,
    gate_up_bias: _Array | None,
    down_bias: _Array | None,
    format: str,
    activation: str,
    alpha: float,
    limit: float,
    up_offset: float,
    interleaved: bool,
    sms: int,
    allocate: Callable[..., _Array],
    byte_dtype: object,
    /,
) -> None: ...
def layer(group: Group, x: _Array, out: _Array, /, *arguments: object) -> None:
    """The other arguments are the fields of `layer_objects`, in python/native/layer.c."""

def shares_gpu(group: Group, /) -> bool: ...
def window(group: Group, /) -> tuple[object, int]: ...
def count_destinations(
    ids: _Array,
    expert_counts: _Array,
    rank_counts: _Array,
    rank_map: _Array,
    node_counts: _Array | None,
    node_ranks: int,
    /,
) -> None: ...
def plan(
    loads: _Array,
    /,
    *,
    dead_ranks: _Array,
    groups: int,
    nodes: int,
    previous: _Array | None,
    max_moved: int | None,
    slot_to_expert: _Array,
    balance: _Array,
    bound: _Array,
    moved: _Array,
    grouped: _Array,
    decode_rows: int,
    weight_rows: int,
) -> None: ...
def measure_plan(
    loads: _Array,
    dead_ranks: _Array,
    slot_to_expert: _Array,
    decode_rows: int,
    weight_rows: int,
    balance: _Array,
    rank_loads: _Array,
    /,
) -> None: ...
def simulate_decode(
    loads: _Array,
    dead_ranks: _Array,
    slot_to_expert: _Array,
    decode_rows: int,
    weight_rows: int,
    results: _Array,
    /,
) -> None: ...
def planner_limits() -> tuple[int, int, int]: ...

class Group: ...  # a capsule

_Gather: TypeAlias = Callable[[bytes], bytes]
_Shape: TypeAlias = Sequence[int]

def create(
    rank: int,
    ranks: int,
    allgather: _Gather,
    /,
    *,
    backend: str,
    device: int,
    experts: int,
    identity_experts: int,
    topk: int,
    dtype: str,
    hidden: int,
    max_tokens: int,
    window_bytes: int,
    arena_bytes: int,
    sms: int,
    max_statistics: int,
    node: int,
    invariant: bool,
    timeout: float,
    transport: str,
) -> tuple[Group, int, int, int, int, int, int, str]: ...
def close(group: Group, /) -> None: ...
def reset(group: Group, rank: int, ranks: int, allgather: _Gather, /) -> None: ...
def check(group: Group, /) -> None: ...
def silent_ranks(group: Group, /) -> bytes: ...
def masked_ranks(group: Group, /) -> bytes: ...
def mask(group: Group, dead: bytes | None, /) -> None: ...
def mask_others(group: Group, rank: int, ranks: int, allgather: _Gather, /) -> None: ...
def rejoin(group: Group, rank: int, ranks: int, allgather: _Gather, /) -> None: ...
def waiting_times(group: Group, /) -> bytes: ...
def abort(group: Group, /) -> None: ...
def set_timeout(group: Group, seconds: float, /) -> None: ...
def allocate(group: Group, size: int, /) -> object: ...
def handle_bytes(group: Group, shape: _Shape, memory: None, /) -> int: ...
def received_tables(
    group: Group, shape: _Shape, memory: _Array, /
) -> tuple[int, int, int, int]: ...
def copy_peer_health(group: Group, out: _Array, /) -> None: ...
def measure(group: Group, shape: _Shape, memory: None, /, *, ids: _Array) -> tuple[int, bytes]: ...
def prepare(
    group: Group,
    shape: _Shape,
    memory: _Array,
    /,
    *,
    ids: _Array,
    weights: _Array | None,
    statistics: _Array | None,
    receipt: dict[str, _Array],
    totals: _Array | None,
) -> None: ...
def dispatch(
    group: Group,
    shape: _Shape,
    memory: _Array,
    /,
    *,
    ids: _Array | None = None,
    weights: _Array | None = None,
    statistics: _Array | None = None,
    receipt: dict[str, _Array] | None = None,
    totals: _Array | None = None,
    x: _Array,
    scales: _Array | None = None,
    out: _Array,
    out_scales: _Array | None = None,
    quantization: int,
    wait: bool,
) -> object: ...
def combine(
    group: Group,
    shape: _Shape,
    memory: _Array,
    /,
    *,
    rows: _Array,
    weights: _Array | None = None,
    identity: _Array | None = None,
    weighted: bool,
    invariant: bool,
    first_addend: _Array | None = None,
    second_addend: _Array | None = None,
    topk_order: bool = False,
    fp8: bool = False,
    in_place: bool = False,
    out: _Array,
    wait: bool,
) -> object: ...
def receive(group: Group, shape: _Shape, memory: _Array, /, *, poll: bool) -> None: ...
def return_weights(
    group: Group, shape: _Shape, memory: _Array, /, *, row_weights: _Array | None, out: _Array
) -> None: ...
def dispatch_backward(
    group: Group,
    shape: _Shape,
    memory: _Array,
    /,
    *,
    grad_rows: _Array,
    grad_row_weights: _Array | None,
    invariant: bool,
    grad_x: _Array,
    grad_weights: _Array | None,
) -> None: ...
def combine_backward(
    group: Group,
    shape: _Shape,
    memory: _Array,
    /,
    *,
    rows: _Array | None,
    weights: _Array | None,
    identity: _Array | None,
    weighted: bool,
    invariant: bool,
    grad_out: _Array,
    grad_rows: _Array,
    grad_weights: _Array | None,
    grad_identity: _Array | None,
) -> None: ...

# A capsule, of a balancer or a rebalancer.
_Balancer: TypeAlias = object
_Allgather: TypeAlias = Callable[[bytes], bytes]
# The layer, this rank's slots as a matrix, and the bytes of all experts on the host.
_Tensors: TypeAlias = Sequence[tuple[int, _Array, _Array | None]]

def balancer_create(rank: int, ranks: int, /, **config: object) -> _Balancer: ...
def balancer_close(balancer: _Balancer, /) -> None: ...
def balancer_route(
    balancer: _Balancer,
    layer: int,
    slots: _Array | None,
    real_tokens: _Array | None,
    pin: _Array | None,
    repeat: bool,
    ids: _Array | None,
    group: Group | None,
    rule: str,
    low_latency: bool,
    /,
) -> None: ...
def balancer_resolve_rule(
    balancer: _Balancer, group: Group | None, rule: str, low_latency: bool, /
) -> str: ...
def balancer_gate(
    balancer: _Balancer,
    layer: int,
    slots: _Array,
    real_tokens: _Array | None,
    pin: _Array | None,
    repeat: bool,
    /,
    *gating: object,
) -> None: ...
def balancer_counts(balancer: _Balancer, /) -> object: ...
def balancer_end_step(balancer: _Balancer, gathered: _Array | None, /) -> None: ...
def balancer_set_counting(balancer: _Balancer, counting: bool, /) -> None: ...
def balancer_read(
    balancer: _Balancer,
    window: _Array,
    decayed: _Array,
    rank: int,
    ranks: int,
    allgather: _Allgather,
    /,
) -> None: ...
def balancer_expect(balancer: _Balancer, first_layer: int, rows: _Array, /) -> None: ...
def balancer_stage(balancer: _Balancer, first_layer: int, plans: _Array, /) -> None: ...
def balancer_switch(balancer: _Balancer, step: int | None, /) -> None: ...
def balancer_state(balancer: _Balancer, /) -> tuple[int, int, int, bool]: ...
def rebalancer_create(
    rank: int, ranks: int, allgather: _Allgather, /, **config: object
) -> tuple[_Balancer, int, int, int]: ...
def rebalancer_report(rebalancer: _Balancer, /) -> object: ...
def rebalancer_start(rebalancer: _Balancer, tensors: _Tensors, /) -> None: ...
def rebalancer_stop(rebalancer: _Balancer, /) -> None: ...
def rebalancer_commit_or_sum(
    rebalancer: _Balancer,
    rank: int,
    ranks: int,
    allgather: _Allgather,
    sums: bool,
    tensors: _Tensors | None,
    /,
) -> None: ...
def rebalancer_reset(
    rebalancer: _Balancer, rank: int, ranks: int, allgather: _Allgather, /
) -> None: ...
def rebalancer_set_timeout(rebalancer: _Balancer, seconds: float, /) -> None: ...
def rebalancer_abort(rebalancer: _Balancer, /) -> None: ...
def rebalancer_plan(rebalancer: _Balancer, plan: _Array, /) -> None: ...
def rebalancer_install(rebalancer: _Balancer, plan: _Array, /) -> None: ...
def rebalancer_drop_ranks(rebalancer: _Balancer, dead_ranks: _Array, /) -> None: ...
def rebalancer_moves(rebalancer: _Balancer, /) -> bytes: ...
def rebalancer_finish_moves(rebalancer: _Balancer, succeeded: bool, /) -> None: ...
def rebalancer_state(rebalancer: _Balancer, /) -> tuple[Any, ...]: ...
def rebalancer_check(rebalancer: _Balancer, /) -> None: ...

class Copier: ...

def copier_bytes(expert_bytes: int, spare_slots: int, /) -> int: ...
def copier_create(
    group: Group,
    rank: int,
    ranks: int,
    allgather: Callable[[bytes], bytes],
    expert_bytes: int,
    spare_slots: int,
    cost: int,
    row_seconds: float,
    /,
) -> tuple[Copier, object, int, float]: ...
def copier_route(
    group: Group,
    copier: Copier,
    ids: _Array,
    slots: _Array,
    copies: _Array,
    tag: int,
    /,
) -> None: ...
def copier_transfer(
    group: Group,
    copier: Copier,
    copies: _Array,
    tensors: list[_Array],
    spares: list[_Array] | None,
    tag: int,
    /,
) -> Any: ...
def copier_wait(group: Group, copier: Copier, copies: _Array, /) -> None: ...
def move_spare_rows(rows: _Array, spare: _Array, offsets: _Array, returns: bool, /) -> None: ...
