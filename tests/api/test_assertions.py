"""check="assert", and a Permute whose buffer has been overwritten."""

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from cuperm import permute, take, take_along_axis
from cuperm._backends.torch import checks
from cuperm._commands.cases import DeviceIndexCase, PermutationCase
from cuperm._commands.check.quick_cases import device_index_cases
from cuperm.nn import Permute
from tests.cpu_cuda import run, simulating
from tests.cpu_cuda.device import KernelError
from tests.gpus import CRAMPED, CRAMPED_CLUSTERS, H100, TINY
from tests.helpers import assert_same_bits, families, numbered, on_each_path, run_python

ASSERTED = [
    *((case, TINY) for case in device_index_cases(30_000) if case.check == "assert"),
    *(
        (DeviceIndexCase(shape, 4, -1, function, index_shape, check="assert"), gpu)
        for gpu in (CRAMPED, CRAMPED_CLUSTERS)
        for function in ("permute", "inverse", "take_along_axis")
        for shape, index_shape in (((16, 5251), (1, 5251)), ((2, 6000), (2, 6000)))
    ),
    # Nothing moves, or nothing is looked up.
    (DeviceIndexCase((0, 5), 4, -1, "permute", (5,), check="assert"), TINY),
    (DeviceIndexCase((7, 1), 4, -1, "permute", (1,), check="assert"), TINY),
]


def wrong_values(case, indices, at):
    size, limits = case.shape[case.axis], np.iinfo(case.index_dtype)
    values = [size, -size - 1, int(indices[at]) + 2**32, limits.max]
    if case.permutes and size > 1:
        other = list(at)
        other[case.axis % indices.ndim] -= 1
        values = [int(indices[tuple(other)]), *values]
    is_wrong = [values[0] == v or not -size <= v < size for v in values]
    kept = zip(values, is_wrong, strict=True)
    return [
        v for v, wrong in kept if wrong and limits.min <= v <= limits.max and v != case.pad_index
    ]


@pytest.mark.parametrize(("case", "gpu"), ASSERTED, ids=[str(case) for case, _ in ASSERTED])
def test_a_single_wrong_index_fails_the_assertion(programs, case, gpu):
    before, wanted = case.contents()
    with simulating(programs, gpu) as device:
        assert case.arena.mismatch(run(case, before), wanted) is None
    assert device.waits == 0
    indices = case.arena.inputs[1].within(before).view(case.index_dtype)
    for number, position in enumerate([0, indices.size // 2, indices.size - 1]):
        at = np.unravel_index(position, indices.shape)
        right, values = indices[at], wrong_values(case, indices, at)
        for value in values[number::3]:
            indices[at] = value
            with simulating(programs, gpu), pytest.raises(KernelError, match="out of range"):
                run(case, before)
        indices[at] = right


@pytest.mark.usefixtures("simulated")
def test_an_empty_axis_has_no_index_in_range():
    x, indices = np.ones((3, 0)), np.zeros(2, int)
    assert not take(x, indices, 1, pad_index=0, check="assert").any()
    with pytest.raises(KernelError, match="out of range"):
        take(x, indices, 1, check="assert")


@pytest.mark.parametrize(
    "case",
    [
        PermutationCase((8, 512), 4, function="Permute.forward"),
        PermutationCase((32768, 4096), 2, function="Permute.inverse"),
        PermutationCase((1024, 151_936), 4, function="Permute.forward"),
        PermutationCase((64, 4096, 768), 2, axis=1, function="Permute.forward"),
        DeviceIndexCase((8192, 6144), 4, -1, "permute", (8192, 6144), check="assert"),
        DeviceIndexCase((256, 128_256), 4, -1, "inverse", (256, 128_256), check="assert"),
        *(c for c in device_index_cases(8_000_000) if c.check == "assert" and "take" in c.function),
    ],
    ids=str,
)
def test_an_assertion_takes_no_launch_of_its_own(case):
    assert "validate" not in families(case, H100) or not case.arena.y.layout.nbytes


@on_each_path
def test_right_indices_give_the_checked_result_and_gradient(device):
    x = numbered(3, 5, device=device).requires_grad_()
    order = torch.tensor([4, -5, 2, 1, -2], device=device)
    for call in (
        lambda check: permute(x, order, check=check),
        lambda check: permute(x, order.expand(3, 5), inverse=True, check=check),
        lambda check: take(x, order // 2, 1, pad_index=2, check=check),
        lambda check: take_along_axis(x, order[None, :3], check=check),
        lambda check: take(x, [0, -1], 0, check=check),
    ):
        ys = call("assert"), call(True)
        assert_same_bits(*ys)
        assert_same_bits(*(torch.autograd.grad(y, x, ys[0].detach())[0] for y in ys))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def exported(function):
    class Model(torch.nn.Module):
        def forward(self, x, indices):
            return function(x, indices)

    return torch.export.export(Model(), (numbered(1, 3), torch.tensor([[0, 1, 2]]))).module()


def on_numpy(function):
    return lambda x, indices: function(x.numpy(), indices.numpy())


@pytest.mark.parametrize("wrap", [lambda f: f, on_numpy, compiled, exported, torch.vmap])
@pytest.mark.parametrize(
    ("function", "wrong", "message"),
    [
        (take, [0, 3, 1], "is 3; for an axis of length 3"),
        (take_along_axis, [0, -4, 1], "is -4; for an axis of length 3"),
        (permute, [0, 2, -1], "is -1, already used"),
    ],
)
def test_without_a_gpu_it_raises_the_usual_error(wrap, function, wrong, message):
    call = wrap(lambda x, indices: function(x, indices, -1, check="assert"))
    assert call(numbered(1, 3), torch.tensor([[2, 0, -2]])).flatten().tolist() == [2, 0, 1]
    with pytest.raises(ValueError, match=message):
        call(numbered(1, 3), torch.tensor([wrong]))


@pytest.mark.parametrize("function", [permute, take, take_along_axis])
@pytest.mark.parametrize("check", ["Assert", "", None, 1])
def test_any_other_check_is_refused(function, check):
    with pytest.raises(TypeError, match='True, False or "assert"'):
        function(np.ones(2), [0, 1], check=check)


def test_torchs_own_functions_find_what_the_host_finds():
    random = np.random.default_rng(0)
    for function, index_shape in [("permute", (3,)), ("permute", (2, 3)), ("take", (2,))] * 100:
        op = DeviceIndexCase((2, 3), 4, -1, function, index_shape, pad_index=4, check="assert").op()
        indices = random.integers(-4, 5, index_shape)
        if function == "permute" and random.random() < 0.5:
            indices = random.random(index_shape).argsort() - random.choice([0, 0, 3], index_shape)
        if checks.are_right(op, numbered(2, 3), torch.tensor(indices)):
            op.check_on_host((2, 3), indices)
        else:
            with pytest.raises(ValueError, match=r"perm|indices"):
                op.check_on_host((2, 3), indices)


def ruined(length=8):
    layer = Permute(range(length))
    average = AveragedModel(layer, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    for _ in range(3):
        average.update_parameters(layer)
    assert len(set(average.module.indices.tolist())) < length
    return average.module


@pytest.mark.parametrize("device", ["cpu", "simulated"], indirect=True)
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_an_averaged_buffer_is_an_error_with_its_remedy(device, needs_gradient):
    layer, x = ruined(), numbered(2, 8).requires_grad_(needs_gradient)
    program = torch.export.export(layer, (x,)).module()
    for call in (layer, layer.inverse, compiled(layer), program, torch.vmap(layer)):
        with pytest.raises((ValueError, KernelError), match=r"moving average.*use a Permutation"):
            call(x)
    layer.reset_parameters()
    assert_same_bits(layer(x), x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("take(x, order, 1, check='assert')", "an index is out of range"),
        ("take(x.repeat(300, 1), order, 1, check='assert')", "an index is out of range"),
        ("take(x.T.repeat(1, 8), order, 0, check='assert')", "an index is out of range"),
        ("take_along_axis(x.repeat(99, 1), order.repeat(792, 1), check='assert')", "out of range"),
        ("take(cupy.asarray(x), cupy.asarray(order), 1, check='assert')", "out of range"),
        ("permute(x, order, check='assert')", "no permutation"),
        ("permute(x.repeat(99, 1), order.repeat(792, 1), check='assert')", "no permutation"),
        ("permute(x[:0], order, check='assert')", "no permutation"),
        ("layer.inverse(x.repeat(3000, 1).requires_grad_())", "moving average"),
    ],
)
def test_on_a_gpu_it_is_captured_and_fails_as_torch_does(call, message):
    """A failed assertion ends the process's use of the GPU."""
    code = f"""
        import os, cupy, torch
        from cuperm import permute, take, take_along_axis
        from cuperm.nn import Permute

        os.dup2(1, 2)
        x, layer = torch.ones(8, 512, device="cuda"), Permute(range(512)).cuda()
        order, stream = layer.indices, torch.cuda.Stream()
        with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
            torch.cuda.synchronize()
            {call}
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                y = {call}
        graph.replay()
        torch.cuda.synchronize()
        print("passed", flush=True)
        order[300] = {512 if "take" in call else -1}
        graph.replay()
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    """
    after = run_python(code).partition("passed")[2]
    assert message in after
    assert "device-side assert" in after
