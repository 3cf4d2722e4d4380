"""Three successors of Muon, on public names. To train with them:

python examples/char_transformer.py --optimizer muon normuon polar_express cautious_decay
"""

import jax
import jax.numpy as jnp
import numpy as np

from minopt import kit
from minopt.kit import ops

# The Polar Express (Amsel et al., 2025): the best quintic for each of five steps.
# Use it as `minopt.muon(step_size, ns_coeffs=POLAR_EXPRESS)`.
QUINTICS = np.array(
    [
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    ]
)
# As a margin for rounding, each step divides its input by 1.01, and the first does so twice.
POLAR_EXPRESS = QUINTICS / (1.01 ** np.array([2, 1, 1, 1, 1]))[:, None] ** np.array([1, 3, 5])


@kit.optimizer(slots=("params", "m", "v"), roles={"m": "moment", "v": "exact"})
def normuon(
    step_size: kit.Rate,
    b1: kit.Fraction = 0.95,
    b2: kit.Fraction = 0.95,
    coefficients=(3.4445, -4.775, 2.0315),
):
    """NorMuon (Li et al., 2025): Muon's step, shared out evenly among the neurons.

    This is the rule for one matrix. Use it as `minopt.per_matrix(normuon(...), axes, otherwise)`.
    """

    def init(x):
        return x, jnp.zeros_like(x), jnp.zeros(x.shape[1], x.dtype)

    def update(i, g, slots):
        x, m, v = slots
        m = ops.average(m, g, b1)
        u = ops.orthogonalize(ops.average(m, g, b1), coefficients=coefficients)
        v = ops.average(v, ops.square(u).mean(axis=0), b2)  # A column is a neuron.
        even = ops.ratio(u, ops.sqrt(v))
        # As in the authors' code, the step keeps the size that Muon's has.
        size = ops.ratio(ops.l2_norm(u), ops.l2_norm(even)) * max(1, x.shape[1] / x.shape[0]) ** 0.5
        return x - step_size * size * even, m, v

    return init, update, kit.first_slot


@kit.wrapper(elementwise=True)
def cautiously_decayed(inner, decay: kit.Number):
    """Cautious weight decay (Chen et al., 2025): only where the step does not lead away from 0.

    As for `minopt.decayed`, `decay` is usually `minopt.product(step_size, weight_decay)`.
    """

    def decayed(old, new):
        return new - jnp.where((old - new) * old >= 0, decay * old, 0)

    def update(i, grads, state, own):
        old = inner.params(state)
        state = inner.update(i, grads, state)
        return inner.set_params(state, jax.tree.map(decayed, old, inner.params(state))), own

    return lambda params: (inner.init(params), {}), update
