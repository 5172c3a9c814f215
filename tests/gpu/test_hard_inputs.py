"""Hard inputs that only a GPU has, for every function: sizes, streams and contexts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.helpers import assert_same_bits, keep_busy, numbered, run_python
from tests.ways import FUNCTIONS, every_function, made

pytestmark = pytest.mark.gpu


def assert_right(function, x, axis):
    ours, theirs = made(function, x.shape, "cuda", axis)
    got, wanted = ours(x), theirs(x)
    for part, right in zip(got.chunk(16), wanted.chunk(16), strict=True):
        assert torch.equal(part, right), (function, axis)


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, device="cuda")


def test_offsets_past_32_bits():
    """One test, so that parallel runs do not each take 13 GB."""
    x = random_bytes(65537, 65536)
    far_rows = x.as_strided((3, 16), (2**31, 1))
    for function in FUNCTIONS:
        for axis in (0, 1):
            assert_right(function, x, axis)
            assert_right(function, far_rows, axis)
        if function not in ("transpose", "module", "module inverse"):
            ours, theirs = made(function, far_rows.shape, "cuda")
            wanted = theirs(far_rows)
            assert_same_bits(ours(far_rows, out=far_rows), wanted)
    del x, far_rows
    torch.cuda.empty_cache()


@every_function
@pytest.mark.parametrize("shape", [(2, 2**28), (65537, 2, 2), (2**23 + 1, 2), (2, 2**23 + 1)])
def test_shapes_past_a_grids_limits(function, shape):
    assert_right(function, random_bytes(*shape), shape.index(2))


@every_function
def test_work_goes_on_the_current_stream(function):
    ours, theirs = made(function, (300, 1000), "cuda")
    x, filling = torch.zeros(300, 1000, device="cuda"), numbered(300, 1000, device="cuda")
    ours(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        keep_busy()
        y = ours(x.copy_(filling))
        assert function == "one-off" or not stream.query(), "a repeated call must not synchronise"
    stream.synchronize()
    assert_same_bits(y, theirs(filling))


@pytest.mark.parametrize("function", [name for name in FUNCTIONS if name != "one-off"])
def test_a_graph_replays_on_new_input(function):
    ours, theirs = made(function, (600, 600), "cuda")
    x = torch.zeros(600, 600, device="cuda")
    ours(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ours(x)
    x.normal_()
    graph.replay()
    assert_same_bits(y, theirs(x))


@every_function
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_call_is_a_threads_first_use_of_cuda(function, is_warm):
    x = numbered(4, 64 + is_warm, device="cuda")
    ours, theirs = made(function, x.shape, "cuda")
    ours(x) if is_warm else torch.empty_like(x)  # so that allocating makes no CUDA call
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(ours, x).result(), theirs(x))


@pytest.mark.parametrize("function", ["compiled in", "table", "one-off", "module", "transpose"])
def test_a_backward_pass_is_the_first_in_its_process(function):
    code = f"""
        import torch
        from tests.ways import made
        ours, theirs = made({function!r}, (3, 3), "cuda")
        x, gradient = torch.zeros(3, 3, device="cuda", requires_grad=True), torch.randn(3, 3).cuda()
        ours(x).backward(gradient)
        print(torch.equal(theirs(x.grad), gradient))
    """
    assert run_python(code) == "True"


@every_function
def test_an_array_on_a_gpu_that_is_not_current(function, cupy):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = numbered(300, 1000, device="cuda:1")
    ours, theirs = made(function, x.shape, x.device)
    assert_same_bits(ours(x), theirs(x))
    if "module" not in function:
        with cupy.cuda.Device(1):
            array = cupy.from_dlpack(x)
        assert_same_bits(torch.from_dlpack(ours(array)), theirs(x))
    assert torch.cuda.current_device() == cupy.cuda.runtime.getDevice() == 0
