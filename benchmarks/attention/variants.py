"""The data, the contestants and the ceilings of `decode.py`."""

import functools
import math
import time

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from coda.costs.attention import NUM_CUT_FEATURES, Domain, DurationModel, GainModel
from coda.kernels.geometry import Geometry
from coda.policy.cohorts import CompatibilityAware

BLOCK_SIZE = {"cpu": 128, "cuda": 16}  # vLLM's defaults


@functools.cache
def arena(name, num_bytes, dtype, device):
    """Memory that is kept for reuse: on a virtual machine, fresh pages can cost seconds a GiB."""
    return torch.empty(num_bytes // dtype.itemsize, dtype=dtype, device=device)


class Pool:
    """A paged cache of random KV, far larger than the processor's caches."""

    def __init__(self, heads, num_bytes, dtype, device, *, for_gpu_kernel=False):
        """`for_gpu_kernel` keeps the GPU's layout on a CPU, for Triton's interpreter."""
        layout = "cuda" if for_gpu_kernel else device.type
        self.geometry = geometry = Geometry(*heads, BLOCK_SIZE[layout])
        self.num_bytes, self.dtype, self.device = num_bytes, dtype, device
        self.token_bytes = 2 * geometry.num_kv_heads * geometry.head_size * dtype.itemsize
        self.num_blocks = num_bytes // self.token_bytes // geometry.block_size
        self.num_tokens = self.num_blocks * geometry.block_size
        shape = (self.num_tokens, geometry.num_kv_heads, 2 * geometry.head_size)
        pairs = self.room("pairs")[: math.prod(shape)].view(shape).uniform_(-2, 2)
        self.keys, self.values = pairs.chunk(2, dim=-1)
        self.cache = pairs.unflatten(0, (self.num_blocks, -1)).transpose(1, 2)
        if layout == "cpu":
            from coda.kernels.cpu.cache import write_kv

            self.cache = self.room("cache")[: pairs.numel()].view(self.cache.shape)
            write_kv(self.cache, self.keys, self.values, torch.arange(self.num_tokens))

    def room(self, name):
        return arena(name, self.num_bytes, self.dtype, self.device)


class Batch:
    """Requests over shuffled blocks, shortest first. They begin with `shared` tokens in common."""

    def __init__(self, name, pool, lengths, rng, shared=0, query_len=1):
        self.name, self.pool, self.lengths, self.shared = name, pool, lengths, shared
        geometry, device = pool.geometry, pool.device
        self.table = block_table(lengths, geometry.block_size, pool.num_blocks, shared, rng)
        self.starts = np.arange(len(lengths) + 1, dtype=np.int32) * query_len
        self.on_device = [
            torch.tensor(a, device=device) for a in (self.starts, lengths, self.table)
        ]
        shape = (len(lengths) * query_len, geometry.num_heads, geometry.head_size)
        self.query = torch.randn(shape, dtype=pool.dtype, device=device)
        self.out = torch.empty_like(self.query)
        self.scale = geometry.head_size**-0.5

    def slots(self, row):
        size = self.pool.geometry.block_size
        positions = torch.arange(int(self.lengths[row]), device=self.pool.device)
        return self.on_device[2][row, positions // size] * size + positions % size

    def unpaged(self):
        """Each request's keys and values, each contiguous `[1, kv heads, tokens, head size]`."""
        pool, geometry = self.pool, self.pool.geometry
        sizes = (self.lengths.astype(np.int64) * pool.token_bytes // pool.dtype.itemsize).tolist()
        copies = []
        for row, room in enumerate(pool.room(self.name)[: sum(sizes)].split(sizes)):
            copy = room.view(2, 1, geometry.num_kv_heads, -1, geometry.head_size)
            slots = self.slots(row)
            for source, target in zip((pool.keys, pool.values), copy, strict=True):
                for head in range(geometry.num_kv_heads):
                    torch.index_select(source[:, head], 0, slots, out=target[0, head])
            copies.append(copy.unbind())
        return copies

    @functools.cached_property
    def expected(self):
        """In float64. It goes through the context in chunks, which keeps the copies small."""
        geometry, outs = self.pool.geometry, []
        for row, length in enumerate(self.lengths.tolist()):
            query = self.query[self.starts[row] : self.starts[row + 1]].double() * self.scale
            query = query.unflatten(1, (geometry.num_kv_heads, -1))
            limit = torch.arange(length - len(query), length, device=query.device)
            out = total = 0
            slots, pool = self.slots(row), self.pool
            for start in range(0, length, chunk := 1 << 16 if query.is_cuda else 512):
                k, v = (t[slots[start : start + chunk]].double() for t in (pool.keys, pool.values))
                seen = start + torch.arange(len(k), device=query.device) <= limit[:, None]
                weights = torch.einsum("qhgd,thd->qhgt", query, k).exp() * seen[:, None, None]
                out = out + torch.einsum("qhgt,thd->qhgd", weights, v)
                total = total + weights.sum(-1, keepdim=True)
            outs.append((out / total).flatten(1, 2))
        return torch.cat(outs)


def block_table(lengths, block_size, num_blocks, shared, rng):
    counts = -(-lengths // block_size)
    table = np.zeros((len(lengths), counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = rng.permutation(num_blocks)[: counts.sum()]
    table[:, : shared // block_size] = table[0, : shared // block_size]
    return table


def variants(batch, skipped):
    """By name, a function that writes the batch's attention into `batch.out`."""
    if batch.shared:
        return {} if batch.query.is_cuda else _cpu(batch, ("unshared", "balanced"))
    if not batch.query.is_cuda:
        return {"pytorch": _pytorch(batch), **_cpu(batch, ("one split", "cohorts", "balanced"))}
    launches = {"pytorch": _pytorch(batch), **_gpu(batch)}
    for name, make in PEERS.items():
        if name not in skipped:
            try:
                launch = make(batch)
                launch()
                launches[name] = launch
            except Exception as error:  # a peer may be absent, or not built for this GPU
                skipped[name] = f"{type(error).__name__}: {error}"[:200]
    return launches


def _pytorch(batch):
    """The fastest of three forms, a request at a time, over contiguous copies made for free."""
    geometry, copies = batch.pool.geometry, batch.unpaged()
    grouped = (1, geometry.num_kv_heads, geometry.group, geometry.head_size)

    def fused(query, keys, values):
        return scaled_dot_product_attention(query.view(grouped), keys, values)

    def fused_gqa(query, keys, values):
        return scaled_dot_product_attention(query[None, :, None], keys, values, enable_gqa=True)

    def products(query, keys, values):
        return (query.view(grouped) * batch.scale @ keys.mT).softmax(-1) @ values

    def launch(form):
        for query, out, kv in zip(batch.query, batch.out, copies, strict=True):
            out.copy_(form(query, *kv).reshape(out.shape))

    # Unfused, 16-bit scores are too coarse to pass the check.
    forms = [fused, fused_gqa, *([products] if batch.pool.dtype == torch.float32 else [])]
    launches = [functools.partial(launch, form) for form in forms]
    clocks = [timer(launch, batch.pool.device) for launch in launches]
    return launches[np.argmin([min(clock(), clock()) for clock in clocks])]


def _cpu(batch, names):
    from coda.kernels.cpu.attention import plan, run

    rows = np.arange(len(batch.lengths))
    options = {
        "one split": [{"balanced": False}],
        "cohorts": [{"balanced": False, "rows": half} for half in np.array_split(rows, 2)],
        "unshared": [{"share_prefixes": False}],
        "balanced": [{}],
    }

    def launch(plans):
        for planned in plans:
            run(planned, batch.query, batch.pool.cache, batch.out, batch.scale)

    step = (batch.pool.geometry, batch.starts, batch.lengths, batch.table)
    return {
        name: functools.partial(launch, [plan(*step, **chosen) for chosen in options[name]])
        for name in names
    }


def prefill_variants(batch):
    ((keys, values),) = batch.unpaged()
    length, query = keys.shape[2], batch.query.transpose(0, 1)[None]
    mask = torch.arange(length) <= torch.arange(length - len(batch.query), length)[:, None]

    def pytorch():
        result = scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)
        batch.out.copy_(result[0].transpose(0, 1))

    return {"pytorch": pytorch, **_cpu(batch, ["balanced"])}


def _gpu(batch):
    from coda.kernels.gpu.attention import Decoder, Tuning, programs_per_head

    pool, size = batch.pool, len(batch.lengths)
    starts, lengths, table = batch.on_device
    programs = programs_per_head(pool.geometry, pool.device, Tuning.default(pool.device))

    def launcher(bounds, balanced):
        """Unbalanced, it takes the split count that fills the device once, as FlashAttention 2."""
        launches = []
        for low, high in bounds:
            fill = max(1, programs // (high - low))
            decoder = Decoder(
                pool.geometry, high - low, pool.device, splits=0 if balanced else fill
            )
            rows = (starts[low : high + 1], lengths[low:high], table[low:high])
            launches.append((decoder, (batch.query, pool.cache, batch.out, *rows, batch.scale)))
        return lambda: [decoder.run(*arguments) for decoder, arguments in launches]

    return {
        "one split": launcher([(0, size)], balanced=False),
        "cohorts": launcher([(0, size // 2), (size // 2, size)], balanced=False),
        "balanced": launcher([(0, size)], balanced=True),
    }


def _varlen_arguments(batch):
    keys, values = batch.pool.cache.transpose(1, 2).chunk(2, dim=-1)
    starts, lengths, table = batch.on_device
    return {
        **{"q": batch.query, "k": keys, "v": values, "out": batch.out, "block_table": table},
        **{"cu_seqlens_q": starts, "max_seqlen_q": 1, "softmax_scale": batch.scale},
        **{"seqused_k": lengths, "max_seqlen_k": int(batch.lengths.max()), "causal": True},
    }


def _vllm_triton(batch):
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    geometry, segments = batch.pool.geometry, 16  # as its backend sets them
    shape = (len(batch.lengths), geometry.num_heads, segments)
    empty = functools.partial(torch.empty, dtype=torch.float32, device=batch.pool.device)
    return functools.partial(
        unified_attention,
        **_varlen_arguments(batch),
        **dict.fromkeys(["q_descale", "k_descale", "v_descale"]),
        window_size=(-1, -1),
        softcap=0,
        seq_threshold_3D=128 // geometry.num_kv_heads,
        num_par_softmax_segments=segments,
        softmax_segm_output=empty(*shape, geometry.head_size),
        softmax_segm_max=empty(shape),
        softmax_segm_expsum=empty(shape),
    )


def _flash_attention(batch):
    from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, get_flash_attn_version

    version = get_flash_attn_version(head_size=batch.pool.geometry.head_size)
    return functools.partial(flash_attn_varlen_func, **_varlen_arguments(batch), fa_version=version)


def _flashinfer(batch):
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    pool, geometry = batch.pool, batch.pool.geometry
    counts = -(-batch.lengths // geometry.block_size)
    pages = (
        np.cumsum([0, *counts]),
        batch.table[np.arange(counts.max()) < counts[:, None]],
        (batch.lengths - 1) % geometry.block_size + 1,
    )
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=pool.device)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
    wrapper.plan(
        *(torch.tensor(a, dtype=torch.int32, device=pool.device) for a in pages),
        *(geometry.num_heads, geometry.num_kv_heads, geometry.head_size, geometry.block_size),
        q_data_type=pool.dtype,
        kv_data_type=pool.dtype,
    )
    cache = pool.cache.transpose(1, 2).chunk(2, dim=-1)
    return functools.partial(wrapper.run, batch.query, cache, out=batch.out)


PEERS = {"vllm triton": _vllm_triton, "flashattention": _flash_attention, "flashinfer": _flashinfer}


def ceilings(pool):
    """By name, a launch that only reads or only multiplies, and its bytes or operations."""
    flat = (pool.cache.transpose(1, 2) if pool.cache.is_cuda else pool.cache).view(-1)
    words = flat.view(torch.float32)
    on_gpu = flat.is_cuda
    # On a CPU every type's arithmetic is float32.
    size, dtype = (8192, pool.dtype) if on_gpu else (1024, torch.float32)
    a, b, c = torch.randn(3, size, size, dtype=dtype, device=pool.device)
    probes = {
        "read by torch": (words.sum, flat.nbytes),
        "multiply by torch": (lambda: torch.mm(a, b, out=c), 2 * size**3),
    }
    if on_gpu:
        copy = pool.room("copy")[: len(flat)]
        return probes | {"read and write": (lambda: copy.copy_(flat), 2 * flat.nbytes)}
    from benchmarks.attention.ceilings import cpu_probes

    return probes | cpu_probes(words)


def timer(launch, device):
    """A function that runs `launch` and returns its seconds. On a GPU it replays a CUDA graph."""
    if device.type != "cuda":

        def on_cpu():
            start = time.perf_counter()
            launch()
            return time.perf_counter() - start

        return on_cpu

    launch()
    graph, repeats = torch.cuda.CUDAGraph(), 4
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            launch()
    graph.replay()

    def on_gpu():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / repeats

    return on_gpu


def planning_us(lengths, shared, heads, device):
    """The mean host time to plan a step. The GPU kernel needs none: it divides the work itself."""
    policy = CompatibilityAware(
        Domain((1, 64), (1, 1 << 40), (1, 1 << 40)),
        DurationModel((0.0, 0.0, 0.5, 0.0, 0.0), 0.1),
        GainModel((0.01,) * NUM_CUT_FEATURES, 0.0),
    )
    planners = {"cohorts": lambda: policy.choose(np.sort(lengths))}
    if device.type == "cpu":
        from coda.kernels.cpu.attention import plan

        geometry, starts = Geometry(*heads, BLOCK_SIZE["cpu"]), np.arange(65, dtype=np.int32)
        table = block_table(lengths, geometry.block_size, 1 << 17, shared, np.random.default_rng(0))
        planners["balanced"] = lambda: plan(geometry, starts, lengths, table)
    clocks = {name: timer(planner, torch.device("cpu")) for name, planner in planners.items()}
    return {
        name: float(np.mean([clock() for _ in range(2020)][20:])) * 1e6
        for name, clock in clocks.items()
    }
