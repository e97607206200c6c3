"""The closed forms behind the template and kernel estimators, against brute force."""

from itertools import permutations

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from sverl_gym.shapley import all_coalitions, exact_values
from sverl_gym.shapley.kernel import Kernel, _misfit
from sverl_gym.shapley.templates import fewest_pairs, make_template


@pytest.mark.parametrize(("n", "pairs"), [(2, 2), (3, 4), (4, 7), (5, 8), (6, 10), (6, 24), (7, 11), (7, 500)])
def test_a_template_is_exact_on_average_over_all_relabellings(n, pairs):
    template, table = make_template(n, pairs), np.random.default_rng(0).normal(size=(2**n, 1))
    places = np.array(list(permutations(range(n))))
    masks = np.einsum("rpi,i->pr", template.coalitions[:, places], 2 ** np.arange(n))
    estimates = template.estimates(places, table[np.hstack([masks, 2**n - 1 - masks])])
    np.testing.assert_allclose(estimates.mean(axis=0)[:n], exact_values(table), atol=1e-9)


def test_the_smallest_templates_are_unbiased_and_do_not_magnify_noise():
    for n in range(4, 130):
        template = make_template(n, fewest_pairs(n))
        own = np.einsum("ip,pi->p", template.weights, template.coalitions)
        by_size = np.bincount(template.coalitions.sum(axis=1), own)[1:]
        np.testing.assert_allclose(by_size, [0.5 if 2 * size == n else 1 for size in range(1, n // 2 + 1)], atol=1e-8)
        assert np.sum(template.weights**2) * template.rows < 30 * n


@pytest.mark.parametrize(("tilt", "bump"), [(0, 0), (-3, 0), (2, 5), (10, 16)])
def test_a_kernels_shapley_values_and_their_variance(tilt, bump):
    kernel, coalitions = Kernel(np.random.default_rng(0).random(7), tilt, bump), all_coalitions(7).astype(float)
    sections = exact_values(kernel(coalitions, coalitions))
    sections -= sections.mean(axis=0)
    np.testing.assert_allclose(kernel.shapley(coalitions), sections, atol=1e-5 * np.abs(sections).max())
    covariance = exact_values(sections.T)
    assert kernel.shapley_variance() == pytest.approx(np.trace(covariance - covariance.mean(axis=0)), rel=1e-4)


def test_the_gradient_of_the_misfit():
    rng = np.random.default_rng(0)
    data, settings = (rng.permutation(all_coalitions(7))[:50].astype(float), rng.normal(size=(50, 2))), rng.random(10)
    numeric = approx_fprime(settings, lambda point: _misfit(point, *data)[0], 1e-6)
    np.testing.assert_allclose(_misfit(settings, *data)[1], numeric, atol=1e-3)
