"""The handler that runs each product on a fused kernel, which reads the weight as it is stored."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxquant._arguments.shardings import split_leaves
from jaxquant._interpret.interpreter import Handler, Site
from jaxquant._interpret.product import Product
from jaxquant._interpret.tables import from_table
from jaxquant._interpret.tracked import Tracked, Value, has_axes, values_of
from jaxquant._ops.moves.low_rank import FloatLayers, FloatRows
from jaxquant._ops.products import carried
from jaxquant._ops.products.activations import Activations, in_model
from jaxquant._ops.products.contract import Contraction, Operand, contract
from jaxquant._ops.products.contraction import Axes, contracting_as_stored
from jaxquant._ops.products.convolve import Convolution, convolve
from jaxquant._ops.products.epilogue import Epilogue, convolve_with_epilogue
from jaxquant._ops.products.fake_inputs import fake_quantized_input, for_convolution
from jaxquant._ops.products.joint import contract_jointly
from jaxquant._ops.products.low_rank import ragged_times_low_rank, times_low_rank
from jaxquant._ops.products.operands import has_integer_codes, has_integer_steps
from jaxquant._ops.products.planning import Options, Route
from jaxquant._ops.products.ragged_dot import contract_ragged
from jaxquant._types.declined import DeclinedError
from jaxquant._types.names import FLOAT_NAMES
from jaxquant._types.qarray import QArray, with_input, without_activations

_AS_INPUT = "it is multiplied by another QArray, and no kernel does that in integers"


@dataclasses.dataclass(frozen=True)
class Fused(Handler):
    # For the weights that have no setting of their own.
    activations: Activations = dataclasses.field(default_factory=Activations)

    is_stateless = True

    def product(self, site: Site, product: Product) -> jax.Array:
        check_floats(site)
        if not product.w.is_packed:
            return _with_float_base(site, product)
        product = product._replace(x=_input(site, product))
        added = _times_adapter(site, product)
        product = in_stored_basis(site, product)
        y, route = _multiplied(site, product, self.activations_for(site, product))
        _report(site, product, route)
        return y if added is None else y + added.astype(y.dtype)

    def with_epilogue(
        self,
        site: Site,
        product: Product,
        rounded: QArray | None,
        epilogue: Epilogue,
        following: Activations,
    ) -> tuple[jax.Array, QArray | None]:
        """For a convolution of floats by packed filters that have no adapter and no rotation."""
        operands = _operand(product.x), rounded, _operand(product.w), _convolution(site)
        activations = self.activations_for(site, product)
        y, codes, route = convolve_with_epilogue(*operands, activations, epilogue, following)
        _report(site, product, route)
        return y, codes

    def joint_key(self, site: Site, product: Product) -> Hashable:
        """Equal for `dot_general`s that `jointly` can take. None for one that must run alone."""
        x, w, x_axes, w_axes, *_ = product
        if has_axes(x) or not (has_axes(w) and w.is_packed) or w.rows is not None:
            return None
        spec = w.array._input
        is_plain = not (
            spec.transform or spec.low is not None or x_axes.batch or split_leaves(x, w)
        )
        if not is_plain or _other_than_floats(site):
            return None
        x_axes, _ = contracting_as_stored(x_axes, w.array, w_axes)
        return id(x), x_axes, _options(site), self.activations_for(site, product)

    def jointly(self, sites: Sequence[Site], products: Sequence[Product]) -> list[jax.Array]:
        x, weights = values_of(products[0].x), [without_activations(p.w.array) for p in products]
        orders = [contracting_as_stored(p.x_axes, p.w.array, p.w_axes) for p in products]
        axes, options = tuple(order[1] for order in orders), _options(sites[0])
        activations = self.activations_for(sites[0], products[0])
        routed = contract_jointly(x, orders[0][0], weights, axes, options, activations)
        results = []
        for site, product, (y, route) in zip(sites, products, routed, strict=True):
            _report(site, product := product._replace(x=x), route)
            y, added = _in_order(y, product), _times_adapter(site, product)
            results.append(y if added is None else y + added.astype(y.dtype))
        return results

    def activations_for(self, site: Site, product: Product) -> Activations:
        if not has_float_input(site, product):
            return Activations()
        w, q = product.w, product.w.array
        if q._input.low is not None:
            low, high = (w.for_layer(x, q._permutation[0]) for x in (q._input.low, q._input.high))
            q = with_input(q, low=low, high=high)
        given = dataclasses.replace(self.activations, is_shared=site.shares_input)
        return carried.split_activations(q, w.in_array(product.w_axes.contracting), given)[1]


def check_floats(site: Site) -> None:
    if others := _other_than_floats(site):
        raise DeclinedError(f"its product is one of {others[0]}")


def _other_than_floats(site: Site) -> list[Any]:
    dtypes = (atom.aval.dtype for atom in (*site.eqn.invars[:2], *site.eqn.outvars))
    return [dtype for dtype in dtypes if dtype.name not in FLOAT_NAMES]


def _options(site: Site) -> Options:
    return Options(site.result.dtype, site.eqn.params["precision"] or "default", None)


def has_float_input(site: Site, product: Product) -> bool:
    """Whether `activations` apply to the input: it is neither packed nor a derivative."""
    return not has_axes(product.x) and int(not product.is_left) not in site.phase.with_derivative


def in_stored_basis(site: Site, product: Product) -> Product:
    """The same product, with the input rotated in place of the weight."""
    x: Any
    x, w, x_axes, w_axes, *_ = product
    if not (q := w.array)._input.rotated:
        return product
    if site.name != "dot_general":
        raise DeclinedError("it is rotated, which only `dot_general` makes up for")
    q = with_input(q, smoothing=w.for_layer(q._input.smoothing, q._permutation[0]))
    if not isinstance(x, Tracked):
        x, q = carried.in_stored_basis(jnp.asarray(x), x_axes, q, Axes(*map(w.in_array, w_axes)))
    if q._input.rotated:
        raise DeclinedError("it is rotated, and the product does not contract one matrix's inputs")
    return product._replace(x=x, w=w.replace(array=q))


def _multiplied(site: Site, product: Product, activations: Activations) -> tuple[jax.Array, Route]:
    x, w, x_axes, w_axes, is_left, group_sizes = product
    if site.name == "conv_general_dilated":
        return convolve(_operand(x), _operand(w), _convolution(site), activations)
    result = _result_options(site)
    how = Contraction(x_axes, w_axes, **result)
    if group_sizes is not None:
        return contract_ragged(_operand(x), _operand(w), group_sizes, how, activations)
    if found := from_table(_operand(x), w, how, activations):
        return _in_order(found[0], product), found[1]
    how = Contraction(w_axes, x_axes, **result) if is_left else how
    a, b = map(_operand, product.operands)
    return contract(a, b, how, activations)


def _result_options(site: Site) -> dict[str, Any]:
    return {
        "precision": site.eqn.params["precision"] or "default",
        "dtype": site.result.dtype,
        "out_sharding": site.eqn.params.get("out_sharding"),
    }


def _convolution(site: Site) -> Convolution:
    given = site.eqn.params | _result_options(site)
    return Convolution(*(given[name] for name in Convolution._fields))


def _with_float_base(site: Site, product: Product) -> jax.Array:
    is_rounded = product.w.activations and has_float_input(site, product)
    product = product._replace(x=site.dequantized(product.x, "it is multiplied by frozen floats"))
    x = _fake_quantized_input(site, product) if is_rounded else product.x
    floats: Any = product.w.replace(adapter=None).values()
    base = product._replace(x=x, w=floats)
    y, added = site.bind(*base.operands)[0], _times_adapter(site, product)
    return y if added is None else y + added.astype(y.dtype)


def _fake_quantized_input(site: Site, product: Product) -> jax.Array:
    """The values that the kernel will multiply, once the weight is a `QArray`."""
    x, w, x_axes, w_axes, *_ = product
    x, activations = jnp.asarray(x), in_model(Activations(w.activations))
    if w.labels:
        if not w.labels.spans_inputs(w.in_array(w_axes.contracting)):
            return x
        low, high = w.for_layer(w.labels.low, 0).min(), w.for_layer(w.labels.high, 0).max()
        activations = Activations(w.activations, jnp.stack([low, high]))
    if site.name == "conv_general_dilated":
        activations = for_convolution(activations, w.shape[w_axes.contracting[-1]])
        return fake_quantized_input(x, x_axes, activations)
    # Blocks run in the order of the weight's own axes, and not across gathered experts.
    pairs = dict(zip(w_axes.contracting, x_axes.contracting, strict=True))
    own = sorted(pairs.keys() - {*w.row_axes}, key=w.origins[0].axes.__getitem__)
    batch = *x_axes.batch, *(pairs[axis] for axis in w.row_axes if axis in pairs)
    return fake_quantized_input(
        x, Axes(batch, x_axes.free, tuple(map(pairs.__getitem__, own))), activations
    )


def _times_adapter(site: Site, product: Product) -> jax.Array | None:
    """What the weight's adapter adds, if it has one."""
    x, w, x_axes, w_axes, _, group_sizes = product
    if isinstance(w.adapter, FloatRows) or not (adapter := w.own_adapter):
        return None
    x, precision = jnp.asarray(x), site.eqn.params["precision"]
    if isinstance(adapter, FloatLayers):
        return _times_float_layers(site, product._replace(x=x), adapter)
    if site.name == "conv_general_dilated":
        return site.bind(x, jnp.broadcast_to(adapter.values(), w.shape).astype(w.dtype))[0]
    if group_sizes is not None:
        return ragged_times_low_rank(x, x_axes, adapter, w_axes, group_sizes, precision)
    return _in_order(times_low_rank(x, x_axes, adapter, w_axes, precision or "default"), product)


def _times_float_layers(site: Site, product: Product, layers: FloatLayers) -> jax.Array:
    """Only the steps of a loop that have such a layer pay for the product."""

    def multiplied() -> jax.Array:
        w: Any = jnp.broadcast_to(layers.values(), product.w.shape).astype(product.w.dtype)
        return site.bind(*product._replace(w=w).operands)[0]

    return jax.lax.cond(layers.up.any(), multiplied, lambda: jnp.zeros_like(multiplied()))


def _in_order(y: jax.Array, product: Product) -> jax.Array:
    """From (*batch, *free of the input, *free of the weight) to the order of the operands."""
    first, count = len(product.x_axes.batch), len(product.x_axes.free)
    return jnp.moveaxis(y, range(first, first + count), range(-count, 0)) if product.is_left else y


def _operand(value: Value) -> Operand:
    if isinstance(value, Tracked):
        return without_activations(value.gathered().array)
    return jnp.asarray(value)


def _input(site: Site, product: Product) -> Value:
    """It stays packed only if it can be multiplied in integers."""
    x: Any = product.x
    if not (has_axes(x) and x.is_packed):
        return values_of(x)
    w = product.w
    in_integers = has_integer_steps(x.array) and has_integer_codes(w.array)
    return x if in_integers and not (x.adapter or w.adapter) else site.dequantized(x, _AS_INPUT)


def _report(site: Site, product: Product, route: Route) -> None:
    x, w, _, w_axes, *_ = product
    kind = "product" if route.kernel else "dequantized"
    site.report(w, kind, route.kernel, route.reason, w_axes.contracting, w_axes.free)
    if isinstance(x, Tracked):
        if route.kernel and route.kernel.startswith("integer"):
            site.report(x, "product", route.kernel)
        else:
            site.report(x, "dequantized", reason=_AS_INPUT)
