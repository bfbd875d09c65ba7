"""The data, the contestants and the ceilings of `decode.py`."""

import functools
import math
from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.attention.racing import timer
from coda.costs.attention import NUM_CUT_FEATURES, Domain, DurationModel, GainModel
from coda.kernels.geometry import Geometry
from coda.policy.cohorts import CompatibilityAware

BLOCK_SIZE = {"cpu": 128, "cuda": 64}  # vLLM's defaults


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
        geometry, device, self.query_len = pool.geometry, pool.device, query_len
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


def variants(batch, skipped, with_baselines=True):
    """By name, a function that writes the batch's attention into `batch.out`."""
    is_plain = with_baselines and not batch.shared
    launches = {"pytorch": _pytorch(batch)} if is_plain else {}
    if not batch.query.is_cuda:
        others = ["unshared"] if batch.shared else ["one split", "cohorts"] * is_plain
        return launches | _cpu(batch, [*others, "balanced"])
    from benchmarks.attention import gpu_variants
    from coda.kernels.gpu.tuning import Card, Tuning

    launches["balanced"] = gpu_variants.balanced(batch)
    if not batch.shared:
        return launches | gpu_variants.peers(batch, skipped)
    tuning = Tuning.fitting(Card.of(batch.pool.device), batch.pool.geometry, batch.query_len, False)
    never = replace(tuning, min_shared=1 << 22)
    return launches | {"unshared": gpu_variants.balanced(batch, tuning=never)}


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


def planning_us(lengths, shared, heads, device):
    """The mean time to plan a step. The GPU kernel is planned on the device."""
    policy = CompatibilityAware(
        Domain((1, 64), (1, 1 << 40), (1, 1 << 40)),
        DurationModel((0.0, 0.0, 0.5, 0.0, 0.0), 0.1),
        GainModel((0.01,) * NUM_CUT_FEATURES, 0.0),
    )
    clocks = {"cohorts": timer(lambda: policy.choose(np.sort(lengths)), torch.device("cpu"))}
    geometry, starts = Geometry(*heads, BLOCK_SIZE[device.type]), np.arange(65, dtype=np.int32)
    table = block_table(lengths, geometry.block_size, 1 << 20, shared, np.random.default_rng(0))
    if device.type == "cpu":
        from coda.kernels.cpu.attention import plan

        clocks["balanced"] = timer(lambda: plan(geometry, starts, lengths, table), device)
    else:
        from coda.kernels.gpu.attention import Decoder

        rows = [torch.tensor(array, device=device) for array in (starts, lengths, table)]
        decoder = Decoder(geometry, device)
        clocks["balanced"] = timer(lambda: decoder.plan(*rows), device)
    return {
        name: float(np.mean([clock() for _ in range(2020)][20:])) * 1e6
        for name, clock in clocks.items()
    }
