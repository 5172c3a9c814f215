"""The operators of compiled graphs on random arguments, against `scatter` of the stored terms."""

from random import Random

import pytest
import torch

import cuperm
from cuperm._accelerate.inductor.operators import SORT, SUM, SUM_INTO
from cuperm._runtime import installation, source

FLOATS = torch.float32, torch.bfloat16, torch.float16
ON_A_GPU = pytest.mark.gpu
DRAWS = [("simulated", seed) for seed in range(24)]
DRAWS += [pytest.param("cuda", seed, marks=ON_A_GPU) for seed in range(60)]


@pytest.mark.parametrize(("device", "seed"), DRAWS, indirect=["device"])
def test_a_fused_sum_has_the_bits_of_its_steps(device, seed):
    draw = Random(seed)
    torch.manual_seed(seed)
    count = draw.choice([1, 31, 32, 129, 1500, 9000] + [300_000] * 2 * (device == "cuda"))
    size, length = (draw.choice([1, 7, count // 3 + 1, 30 * min(count, 99)]) for _ in range(2))
    heads, width = draw.choice([(1, 1), (1, 8), (2, 3), (3, 4), (2, 16), (1, 70)])
    indices, origins = (torch.randint(-n, n, (count,), device=device) for n in (size, length))
    indices[: count // 2] *= draw.randrange(2)  # a hub
    origins = draw.choice([origins, origins, None])
    values_dtype, dtype = draw.choice(FLOATS), draw.choice(FLOATS)
    updates = draw.random() < 0.25
    dtype = values_dtype if updates else dtype
    rows, first = count if origins is None else length, draw.choice([0, 0, 1])
    values = torch.randn(rows, heads, first + width, device=device).to(values_dtype)[..., first:]
    weights = torch.randn(count, draw.choice([1, heads]), 1, device=device)
    weights = draw.choice([weights, weights.to(values_dtype), None])
    rounds_terms = dtype != torch.float32 and draw.random() < 0.5

    terms = (values if origins is None else values[origins]).float()
    terms = terms if weights is None else terms * weights.float()
    terms = terms.to(dtype).float() if rounds_terms else terms
    base = torch.randn(size, heads, width, device=device).to(dtype) * updates + 0
    wanted = cuperm.scatter(terms, indices, 0, into=base.float().clone()).to(dtype)

    wraps = [True] * (1 + (origins is not None))
    presorted = draw.choice([None, "terms", "terms" if origins is None else "sources"])
    with_source = (
        (origins, wraps, [size, length]) if presorted == "sources" else (None, [True], [size])
    )
    table = presorted and SORT(indices, *with_source)
    arguments = (
        values,
        indices,
        origins,
        weights,
        table,
        0,
        False,
        wraps,
        rounds_terms,
        presorted,
        size,
    )
    if updates:
        SUM_INTO(got := base, "", *arguments)
    else:
        got = SUM("", *arguments, dtype)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize(("before", "after"), [FLOATS[:2], FLOATS[1::-1], FLOATS[1:]])
def test_casts_compile_and_stay_out_of_local_memory(
    simulated, monkeypatch, architecture, before, after
):
    if missing := installation.fault():
        pytest.skip(missing)
    from cuperm._runtime import driver

    values = torch.ones(9, 2, 64, dtype=before)
    weights = torch.ones(200, 2, 1)
    indices = torch.arange(200) % 9
    SUM(
        "",
        values,
        indices,
        indices,
        weights,
        None,
        0,
        False,
        [True] * 2,
        after.itemsize == 2,
        None,
        9,
        after,
    )
    strict = "-Xptxas=--warn-on-local-memory-usage", "-Xptxas=--warning-as-error"
    monkeypatch.setattr(source, "OPTIONS", (*source.OPTIONS, *strict))
    for kernel in simulated.launched[-2:]:
        assert "Cast<" in kernel.expression
        assert not driver.compile_errors(
            source.family_source(kernel.family), [kernel.expression], architecture
        )
