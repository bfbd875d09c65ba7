"""A model's step times on a GPU, added up from its operators."""

from dataclasses import replace

from coda.costs import operators as work
from coda.costs.curve import Curve
from coda.costs.gpu import Gpu
from coda.costs.model import AttentionKind, AttentionLayers, Linear, ModelShape, Precision
from coda.costs.operators import Operators, Rates, Work
from coda.costs.step import AttentionCosts, StepCosts

# Nobody measured the following. They are assumed, and the same for every model and GPU.
STEP_MS = 0.3
"""Preparing a step's inputs and sampling. Scheduling runs meanwhile, and adds nothing."""
LAYER_MS = 0.015
"""A layer's small kernels: two norms, the rotary embedding, the KV write and the activation."""
ACTIVATION_PASSES = 12
"""How often those kernels read or write a token's hidden state."""
LOGIT_BYTES = 16
"""What sampling reads and writes for each logit."""
HOST_LAYER_MS = 0.15
"""The processor's time to launch a layer outside a full CUDA graph."""

_SIZES = tuple(sorted({float(round(2 ** (half / 2))) for half in range(31)}))


def step_costs(
    shard: ModelShape, operators: Operators, num_gpus: int, *, has_fa2: bool
) -> StepCosts:
    """Of one worker whose `num_gpus` are tensor-parallel, and each hold such a `shard`.

    `has_fa2` says that vLLM's default backend for this model and GPU is FlashAttention 2.
    """
    token_ms = sum(
        _rates(layers, operators, "prefill").running_ms(work.prefill_work(layers, 0, layers.count))
        for layers in shard.attention
    )
    if shard.num_recurrent_layers:
        flops = work.recurrent_prefill_work(shard.state_bytes, shard.num_recurrent_layers).flops
        token_ms += operators.rates("recurrent prefill").compute_ms(flops)
    return StepCosts(
        tokens=Curve.fit((n, _pass_ms(shard, operators, num_gpus, n)) for n in _SIZES),
        positions=Curve.fit((n, _positions_ms(shard, operators, num_gpus, n)) for n in _SIZES),
        prefill_token_ms=token_ms,
        attention=tuple(_attention(layers, operators) for layers in shard.attention),
        host_ms=HOST_LAYER_MS * shard.num_layers,
        fa2_decodes=has_fa2,
        fa2_prefills=has_fa2,
    )


def linear_ms(layer: Linear, operators: Operators, num_tokens: float) -> float:
    rates = operators.rates("linear", layer.precision)
    return layer.count * rates.ms(work.linear_work(layer, num_tokens))


def small_kernels_ms(shard: ModelShape, gpu: Gpu, num_tokens: float) -> float:
    moved_bytes = 2 * ACTIVATION_PASSES * shard.hidden_size * num_tokens
    return shard.num_layers * (LAYER_MS + _plain(gpu).read_ms(moved_bytes))


def sampling_ms(vocab_size: int, gpu: Gpu, num_positions: float) -> float:
    return STEP_MS + _plain(gpu).read_ms(LOGIT_BYTES * vocab_size * num_positions)


def _pass_ms(shard: ModelShape, operators: Operators, num_gpus: int, num_tokens: float) -> float:
    time_ms = small_kernels_ms(shard, operators.gpu, num_tokens)
    time_ms += sum(linear_ms(layer, operators, num_tokens) for layer in shard.linears)
    for experts in shard.experts:
        rates = operators.rates("experts", experts.precision)
        time_ms += experts.count * rates.ms(work.experts_work(experts, num_tokens))
    for layers in shard.attention:
        time_ms += layers.count * _rates(layers, operators, "decode").launch_ms
    if num_gpus > 1:
        hidden = Work(2 * shard.hidden_size * num_tokens)
        time_ms += 2 * shard.num_layers * operators.rates(f"all-reduce over {num_gpus}").ms(hidden)
    return time_ms


def _positions_ms(shard: ModelShape, operators: Operators, num_gpus: int, count: float) -> float:
    time_ms = linear_ms(shard.output_head, operators, count)
    time_ms += sampling_ms(shard.vocab_size * num_gpus, operators.gpu, count)
    if shard.num_recurrent_layers:
        states = work.recurrent_decode_work(shard.state_bytes, count)
        time_ms += shard.num_recurrent_layers * operators.rates("recurrent decode").ms(states)
    return time_ms


def _attention(layers: AttentionLayers, operators: Operators) -> AttentionCosts:
    decode, prefill = (_rates(layers, operators, phase) for phase in ("decode", "prefill"))
    row = work.decode_work(layers, layers.count, 1)
    read_ms, pair_ms = decode.read_ms(row.bytes), decode.compute_ms(row.flops)
    if layers.kind is AttentionKind.SPARSE:
        read_ms, pair_ms = 0.0, decode.running_ms(Work(row.bytes, row.flops))
    expand_ms = 0.0
    if layers.kind is AttentionKind.LATENT:
        weights = layers.count * layers.num_heads * layers.expanded_size * layers.value_size
        expand_ms = operators.rates("linear").compute_ms(2 * weights)
    return AttentionCosts(
        row_ms=decode.running_ms(Work(0, 0, row.items)),
        read_ms=read_ms,
        pair_ms=pair_ms,
        prefill_pair_ms=prefill.running_ms(work.prefill_work(layers, layers.count, 0)),
        expand_ms=expand_ms,
        reach=layers.reach,
        serial_factor=operators.gpu.multiprocessors / layers.num_heads,
    )


def operator_of(layers: AttentionLayers, phase: str) -> str:
    """Kernels are tuned for each head size, so the nearest one that was measured is named."""
    if layers.kind is not AttentionKind.HEADS:
        return f"{layers.kind} attention {phase}"
    size = min((128, 64, 256), key=lambda size: abs(size - layers.key_size))
    return f"attention-{size} {phase}"


def _rates(layers: AttentionLayers, operators: Operators, phase: str) -> Rates:
    operator = operator_of(layers, phase)
    if f"{operator} bf16" not in operators.measured:  # An A100 was measured at one head size.
        operator = operator_of(replace(layers, key_size=128), phase)
    return operators.rates(operator, layers.precision)


def _plain(gpu: Gpu) -> Rates:
    return work.roofline(gpu, "elementwise", Precision.BF16)


def basis(operators: Operators) -> str:
    """What the step times that were made with `operators` rest on, for a result's notes."""
    gpu = operators.gpu.name
    if not operators.measured:
        return f"Step times are a roofline estimate from the datasheet: nobody measured {gpu}."
    said = f"Step times are an estimate from vLLM's kernels as NVIDIA measured them on {gpu}."
    if operators.borrowed:
        said += f" BF16's rates stand in for: {', '.join(sorted(operators.borrowed))}."
    if operators.rooflines:
        said += f" A roofline stands in for: {', '.join(sorted(operators.rooflines))}."
    return said
