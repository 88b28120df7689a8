"""The compiled loop that runs WaveNet one sample at a time."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

JIT_OPTIONS: dict[str, Any] = {"fastmath": True, "error_model": "numpy", "nogil": True, "cache": True}
TILE = 64
"""Outputs that a product holds in registers."""
BURST = 8
"""The most steps for which a layer's past tap is computed in one go, while its weights are in cache."""


def _compute_lambert_coefficients(terms: int) -> tuple[tuple[np.float32, ...], ...]:
    """Expand tanh(x) / x = 1 / (1 + s / (3 + s / (5 + ...))) as two polynomials in s = x^2, highest first."""
    denominator, numerator = np.poly1d([2.0 * terms - 1]), np.poly1d([1.0])
    for odd in range(2 * terms - 3, 0, -2):
        denominator, numerator = odd * denominator + np.poly1d([1, 0]) * numerator, denominator
    return tuple(
        tuple(np.float32(c / denominator(0)) for c in polynomial.coeffs)
        for polynomial in (numerator, denominator)
    )


NUMERATOR, DENOMINATOR = _compute_lambert_coefficients(13)


@njit(inline="always", **JIT_OPTIONS)
def _evaluate_polynomial(c: Any, s: Any) -> Any:
    """Evaluate a polynomial of degree six. As a loop, it slows sampling by over a quarter."""
    return (((((c[0] * s + c[1]) * s + c[2]) * s + c[3]) * s + c[4]) * s + c[5]) * s + c[6]


@njit(inline="always", **JIT_OPTIONS)
def tanh(x: Any) -> Any:
    """Return the hyperbolic tangent within 1e-6, by Lambert's continued fraction, which vectorizes."""
    x = min(max(x, np.float32(-7.5)), np.float32(7.5))
    square = x * x
    return x * _evaluate_polynomial(NUMERATOR, square) / _evaluate_polynomial(DENOMINATOR, square)


@njit(inline="always", **JIT_OPTIONS)
def sigmoid(x: Any) -> Any:
    """Return the logistic function of x."""
    half = np.float32(0.5)
    return half + half * tanh(half * x)


@intrinsic
def _add_product(
    _: Any, out: Any, position: Any, tiles: Any, index: Any, x: Any, start: Any, scale: Any
) -> Any:
    """Add scale * x[start : start + K] @ tiles[index] to out[position:], for tiles (n, K, TILE) and even K.

    It is written in LLVM's portable vectors because numba's own loops keep the sums in memory.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, tiles, x = (
            context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 2, 4)
        )
        position, index, start, scale = (arguments[i] for i in (1, 3, 5, 6))
        floats = ir.VectorType(ir.FloatType(), TILE)
        stored = ir.VectorType(context.get_data_type(signature.args[2].dtype), TILE)
        fast = ("fast",)

        def get_vector_pointer(array: Any, offset: Any, vector_type: Any) -> Any:
            return builder.bitcast(builder.gep(array.data, [offset]), vector_type.as_pointer())

        def add_scaled(total: Any, values: Any, factor: Any) -> Any:
            first = builder.insert_element(floats(None), factor, ir.IntType(32)(0))
            broadcast = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), TILE)(None))
            return builder.fadd(total, builder.fmul(values, broadcast, flags=fast), flags=fast)

        size, rows = position.type, builder.extract_value(tiles.shape, 1)
        # Even and odd rows have their own sums, so that one addition needn't wait for the last.
        sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in range(2)]
        with cgutils.for_range_slice(builder, size(0), rows, size(2)) as (even, _):
            for parity, total in enumerate(sums):
                row = builder.add(even, size(parity))
                offset = builder.mul(builder.add(builder.mul(index, rows), row), size(TILE))
                weights = builder.load(get_vector_pointer(tiles, offset, stored), align=2)
                if stored != floats:
                    weights = builder.sitofp(weights, floats)
                factor = builder.load(builder.gep(x.data, [builder.add(start, row)]))
                builder.store(add_scaled(builder.load(total), weights, factor), total)
        target = get_vector_pointer(out, position, floats)
        product = builder.fadd(*map(builder.load, sums))
        builder.store(add_scaled(builder.load(target, align=4), product, scale), target, align=4)

    return types.void(out, types.intp, tiles, types.intp, x, types.intp, types.float32), generate


@njit(inline="always", **JIT_OPTIONS)
def _multiply(out: Any, position: int, matrices: Any, n: int, x: Any, start: int) -> None:
    """Add matrix n times x[start:] to out[position:]."""
    tiles, scales = matrices
    for tile in range(scales.shape[1]):
        index = n * scales.shape[1] + tile
        _add_product(out, position + tile * TILE, tiles, index, x, start, scales[n, tile])  # type: ignore[call-arg]


@njit(inline="always", **JIT_OPTIONS)
def draw_code(logits: Any, temperature: float, uniform: float, cumulative: Any) -> int:
    """Return the code at which the cumulative softmax exceeds `uniform`."""
    best = np.argmax(logits)
    if temperature == 0:
        return int(best)
    total = 0.0
    for code in range(len(logits)):
        total += np.exp(np.float32((logits[code] - logits[best]) / temperature))
        cumulative[code] = total
    return min(int(np.searchsorted(cumulative, uniform * total, side="right")), len(logits) - 1)


@njit(**JIT_OPTIONS)
def generate_codes(
    net: Any, codes: Any, prompt_length: int, phones: Any, uniforms: Any, temperature: float, logits_out: Any
) -> None:
    """Fill codes[prompt_length:] from `PackedWeights`. Row t of `logits_out`, if any, receives the logits."""
    dilations, units = net.dilations, net.embedding.shape[1]
    width = net.b_in.shape[2]
    first = np.cumsum(dilations) - dilations
    queues = np.zeros(dilations.sum() * units, np.float32)  # each layer's last `dilation` inputs
    preactivations = np.zeros(len(dilations) * BURST * width, np.float32)  # the coming filters and gates
    state = np.empty_like(net.b_out)  # the stream, then the skip sum
    z = np.empty(units, np.float32)
    hidden, logits = np.empty_like(net.b_hidden), np.empty_like(net.b_output)
    cumulative = np.empty(len(logits))
    # Unsigned indices spare the check for negative ones, which stops a loop from vectorising.
    u = np.uintp

    for t in range(len(codes) - 1):
        for i in range(len(state)):
            state[i] = net.b_out[i]
        for i in range(units):
            state[i] += net.embedding[codes[t], i]
        for n in range(len(dilations)):
            burst = min(dilations[n], BURST)
            phase = t & (burst - 1)  # dilations are powers of two
            slot = (first[n] + (t & (dilations[n] - 1))) * units
            position = (n * BURST + phase) * width
            if phase == 0:
                for step in range(burst):
                    phone = phones[min(t + step, len(phones) - 1)]
                    for i in range(width):
                        preactivations[u(position + step * width + i)] = net.b_in[n, phone, i]
                    _multiply(
                        preactivations, position + step * width, net.past, n, queues, slot + step * units
                    )
            for i in range(units):
                queues[u(slot + i)] = state[i]
            _multiply(preactivations, position, net.present, n, state, 0)
            for i in range(units):
                z[i] = tanh(preactivations[u(position + i)]) * sigmoid(
                    preactivations[u(position + units + i)]
                )
            _multiply(state, 0, net.out, n, z, 0)
            for i in range(units):
                state[i] += net.b_residual[n, i]
        for i in range(units, len(state)):
            state[i] = max(state[i], 0)
        hidden[:] = net.b_hidden
        _multiply(hidden, 0, net.hidden, 0, state, units)
        for i in range(len(hidden)):
            hidden[i] = max(hidden[i], 0)
        logits[:] = net.b_output
        _multiply(logits, 0, net.output, 0, hidden, 0)
        if t < len(logits_out):
            for i in range(len(logits)):
                logits_out[t, i] = logits[i]
        if t + 1 >= prompt_length:
            codes[t + 1] = draw_code(logits, temperature, uniforms[t + 1 - prompt_length], cumulative)
