"""The recurrence of RWKV-5 and RWKV-6: y = r S + (r . u k) v, and then S <- diag(w) S + k v^T."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from rwkv_jax.ops.isolation import isolate_documents
from rwkv_jax.ops.span import Span
from rwkv_jax.ops.wkv6.plain import Inputs, Matrix, wkv6_chunked, wkv6_scan
from rwkv_jax.ops.wkv7.inputs import Starts, Vectors
from rwkv_jax.ops.wkv7.modes import Wkv6Heads, choose_mode, interpreting


def wkv6(x: Inputs, state: Matrix, span: Span, mode: str) -> tuple[Vectors, Matrix]:
    """The results are float32."""
    batch, length, _, size = x.r.shape
    if span.valid is not None:
        log_w, k, v = (jnp.where(span.valid[..., None, None], t, 0) for t in (x.log_w, x.k, x.v))
        x = x._replace(log_w=log_w, k=k, v=v)
    chosen = choose_mode(mode, jnp.result_type(x.r, x.k, x.v), Wkv6Heads(size), length, beside=x.r)
    if chosen == "rnn":
        return wkv6_scan(x, state, span.starts)
    if chosen == "parallel":
        results = wkv6_chunked(x, state, span.starts)
    else:
        starts = jnp.zeros((batch, length), bool) if span.starts is None else span.starts
        results = _by_kernel(x, state, starts, mode == "auto" and not interpreting())
    return results if span.starts is None else isolate_documents(wkv6_scan, results, x, state, span.starts)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _by_kernel(x: Inputs, state: Matrix, starts: Starts, or_scan: bool) -> tuple[Vectors, Matrix]:
    """If `or_scan`, arrays that were put on the CPU of a machine with a GPU go to the scan."""
    from rwkv_jax.ops.wkv6.gpu import wkv6_gpu  # Pallas is slow to import.

    if not or_scan:
        return wkv6_gpu(x, state, starts)
    return lax.platform_dependent(x, state, starts, cuda=wkv6_gpu, default=wkv6_scan)


@_by_kernel.defjvp
def _derivative_of_chunks(or_scan: bool, primals: tuple[Inputs, Matrix, Starts], tangents: tuple) -> tuple:
    return jax.jvp(functools.partial(wkv6_chunked, starts=primals[2]), primals[:2], tangents[:2])
