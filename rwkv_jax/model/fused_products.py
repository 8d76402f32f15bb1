"""A projection's product with some tokens, on whichever kernel suits their number and its weights."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rwkv_jax.model.projections import Dense, LoRA, Projection, is_projection
from rwkv_jax.model.quantized import NF4_LEVELS, Fp8Rows, Int8Rows, NF4Blocks
from rwkv_jax.ops.fused import grouped, matmul, matrices, matvec, sparse
from rwkv_jax.ops.fused.chain import Chain
from rwkv_jax.ops.fused.float8 import Float8, Sums, to_float8
from rwkv_jax.ops.fused.launch import BF16, F32
from rwkv_jax.ops.fused.matvec import Product
from rwkv_jax.ops.fused.mixes import Tokens
from rwkv_jax.ops.fused.sparse import Columns

MANY = 1024  # From this many tokens on, a product costs only its arithmetic.
# The tensor cores' kernel does not expand four bits. Otherwise it loses only with one token, and while a few
# rows of weights leave room for other programs.
_FEW_IN_FOUR_BITS, _LONGEST_ROW = 4, 8192
# Into which a product with few outputs is cut, to have a program for each multiprocessor. An int8 program
# also has to widen its weights, and is faster with two, as long as the parts fit the next norm's registers.
_PARTS, _INT8_PARTS, _MOST_SUMS = 4, 8, 2**14


def multiply_all(chain: Chain, jobs: list[Product]) -> list[Any]:
    """In one stage, if that pays. An adapter's second half is then left as a product to be done."""
    fitting = [can_group(job.matrix, len(job.x)) for job in jobs]
    if not all(fitting):
        ours = [job for job, fits in zip(jobs, fitting, strict=True) if fits]
        made = iter(multiply_all(chain, ours) if ours else ())
        return [
            next(made) if fits else multiply(chain.run(job)) for job, fits in zip(jobs, fitting, strict=True)
        ]
    bases = [job.replace(matrix=job.matrix.base, then=None) if _is_adapted(job) else job for job in jobs]
    downs = [Product(Dense(job.matrix.down), job.x, parts=job.parts) for job in jobs if _is_adapted(job)]
    results = grouped.grouped(chain, list(map(_for_kernels, [*downs, *bases])))
    narrow = iter(results)
    return [
        job.replace(matrix=Dense(job.matrix.up), x=next(narrow), onto=y) if _is_adapted(job) else y
        for job, y in zip(jobs, results[len(downs) :], strict=True)
    ]


def finish(chain: Chain, items: Sequence[Any]) -> list[Any]:
    """With each product replaced by its result."""
    while pending := [item for item in items if isinstance(item, Product)]:
        results = iter(multiply_all(chain, pending))
        items = [next(results) if isinstance(item, Product) else item for item in items]
    return list(items)


def added(chain: Chain, x: Tokens, matrix: Projection, y: Tokens) -> Tokens:
    """The stream plus a product. Whole, it has too few outputs to gain from our kernels, unless adapted."""
    job = Product(matrix, y, onto=x)
    if not isinstance(matrix, LoRA) or not can_group(matrix, len(y)):
        return multiply(chain.run(job))
    if matrix.base.shape[1] != x.shape[-1]:
        job = chain.run(job)
        job = Product(Dense(matrix.up), Dense(matrix.down)(job.x), multiply(job.replace(matrix=matrix.base)))
    return finish(chain, [job])[0]


def input_of(chain: Chain, matrix: Projection, item: Any) -> Any:
    """Tokens, or a product's result, as `matrix` takes them."""
    if not takes_float8(matrix):
        return finish(chain, [item])[0]
    if isinstance(item, Product) and isinstance(item.x, Float8):
        return to_float8(_float8_sums(item.matrix, item.x), item.then)
    return to_float8(finish(chain, [item])[0])


def takes_float8(matrix: Any) -> bool:
    return isinstance(matrix, Fp8Rows) and matrix.is_native and matrix.shape[1] % grouped.MULTIPLE == 0


def count_parts(every: Sequence[Any], tokens: int, width: int) -> int | None:
    """Into how many to cut each of these matrices' products, if they can be cut."""
    is_fine = all(type(matrix) is Int8Rows for matrix in every) and _INT8_PARTS * width <= _MOST_SUMS
    counts = (_INT8_PARTS, _PARTS) if is_fine else (_PARTS,)
    return next((n for n in counts if all(can_group(matrix, tokens, n) for matrix in every)), None)


def in_parts(chain: Chain, matrix: Projection, y: Tokens, count: int) -> Float[Array, "M parts*D"]:
    return finish(chain, [Product(matrix, y, dtype=F32, parts=count)])[0]


def multiply(job: Product) -> Any:
    if job.defers_scales and isinstance(job.x, Float8):
        return _float8_sums(job.matrix, job.x)
    terms = [(job.x, job.matrix)]
    if _is_adapted(job):
        terms = [(job.x, job.matrix.base), (Dense(job.matrix.down)(job.x), Dense(job.matrix.up))]
    is_narrow = terms[0][1].shape[0] <= grouped.NARROW
    if job.then and not is_narrow and is_large(terms[0][1], len(job.x)):
        return matmul.product_then([(x, matrix.weight) for x, matrix in terms], job.then)
    y = job.onto
    for x, matrix in terms:  # Written in this order, each sum is part of its product.
        term = _times(matrix, x, F32 if job.then and is_narrow else job.dtype)
        y = term if y is None else term + y
    assert y is not None
    return (job.then(y.astype(F32)) if job.then else y).astype(job.dtype)


def multiply_few(chain: Chain, jobs: list[Product], shift: Any = None) -> list[Array]:
    return matvec.products(chain, list(map(_for_kernels, jobs)), shift)


def can_group(matrix: Any, tokens: int, parts: int = 1) -> bool:
    base = matrix.base if isinstance(matrix, LoRA) else matrix
    is_known = type(base) is Dense or (type(base) is Int8Rows and not base.activations)
    is_whole = not (base.shape[0] % grouped.MULTIPLE or base.shape[1] % (parts * grouped.MULTIPLE))
    sizes = grouped.TOKENS_IF_NARROW if base.shape[0] <= grouped.NARROW else grouped.TOKENS
    return is_known and is_whole and tokens in sizes


def are_few(tokens: int, part: Any, wide: Any) -> bool:
    """Whether the kernels for few tokens are to do all the products in a part of the model.

    The matrices in `wide` have between them each width of input that those kernels would meet.
    """
    every = _projections(part)
    if any(isinstance(p, LoRA) or p.shape[0] % 8 or getattr(p, "activations", False) for p in every):
        return False
    most = int(all(p.shape[1] <= _LONGEST_ROW for p in every))
    if tokens > (_FEW_IN_FOUR_BITS if any(isinstance(p, NF4Blocks) for p in every) else most):
        return False
    return not any(p.shape[1] % matrices.MULTIPLE for p in _projections(wide))


def can_skip(matrix: Any) -> bool:
    is_known = type(matrix) is Dense or (type(matrix) is Int8Rows and not matrix.activations)
    return is_known and matrix.shape[1] % matrices.MULTIPLE == 0


@jax.jit
def by_columns(matrix: Dense | Int8Rows) -> Columns:
    return Columns(matrix.weight.T) if isinstance(matrix, Dense) else Columns(matrix.codes.T, matrix.scale)


def no_parts(key: Projection) -> sparse.Parts:
    return sparse.no_parts(_matrix(key))


def skip_zeros(chain: Chain, key: Product, value: Columns) -> sparse.Parts:
    return sparse.feed_forward(chain, _for_kernels(key), value)


def is_large(projection: Any, tokens: int) -> bool:
    return type(projection) is Dense and tokens >= MANY and matmul.fits(tokens, projection.weight)


def _times(matrix: Any, x: Tokens | Float8, dtype: DTypeLike) -> Array:
    if not isinstance(x, Float8):
        return matrix(x, dtype)
    return (_float8_sums(matrix, x).values * x.scale[:, None] * matrix.scale).astype(dtype)


def _float8_sums(matrix: Fp8Rows, x: Float8) -> Sums:
    sums = jnp.einsum("ti,oi->to", x.steps, matrix.codes.view(x.steps.dtype), preferred_element_type=BF16)
    return Sums(sums, (x.scale, matrix.scale))


def _is_adapted(job: Product) -> bool:
    return isinstance(job.matrix, LoRA)


def _for_kernels(job: Product) -> Product:
    return job.replace(matrix=_matrix(job.matrix))


def _matrix(weights: Any) -> matrices.Matrix:
    if isinstance(weights, NF4Blocks):
        rows, levels = weights.shape[0], tuple(NF4_LEVELS.tolist())
        return matrices.Nibbles(weights.codes.reshape(rows, -1, 32), weights.scale.reshape(rows, -1), levels)
    if isinstance(weights, Int8Rows):
        return matrices.Int8(weights.codes, weights.scale)
    return matrices.Matrix(weights.weight)


def _projections(part: Any) -> list[Any]:
    return list(filter(is_projection, jax.tree.leaves(part, is_leaf=is_projection)))
