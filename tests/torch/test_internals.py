"""The private parts of torch that cuperm leans on still do what it expects."""

import datetime

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from cuperm._backends.torch import dlpack, internals, tensors
from cuperm._layout import dense_strides
from tests.helpers import DEVICES, ROOT, jit_trace, on_each_device, run_python


@pytest.mark.parametrize("device", [DEVICES[1], "simulated"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn, torch.bits16])
def test_dlpack_hands_over_the_tensor_itself(device, dtype):
    x = torch.empty(4, 6, dtype=dtype, device=device)[1:, 3:]
    assert tensors.library.describe(x)[1] == x.data_ptr()


def test_saving_hooks_and_shared_storage_are_seen():
    with torch.autograd.graph.save_on_cpu():
        assert internals.has_saving_hooks()
    assert not internals.has_saving_hooks()
    with torch.inference_mode():
        x = torch.ones(3)
        assert internals.share_storage(x, x[1:].detach())
        assert not internals.share_storage(x, x.clone())


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_both_ways_of_reading_both_kinds_of_capsule_agree(version):
    x = torch.empty(9)[3:]
    capsule = x.__dlpack__(max_version=version)
    assert ("versioned" in repr(capsule)) == bool(version)
    where = dlpack.MEMORY, id(capsule) + dlpack.POINTER_OFFSET
    assert dlpack.read_capsule is not dlpack.read_capsule_by_api
    at, name = dlpack.read_capsule(*where)
    assert (at, name) == dlpack.read_capsule_by_api(*where)
    data, *device, offset = dlpack.readers[name](dlpack.MEMORY, at)
    assert (data + offset, *device) == (x.data_ptr(), *x.__dlpack_device__())


def test_an_unknown_capsule_is_not_read(monkeypatch):
    monkeypatch.setattr(tensors, "to_dlpack", lambda _: datetime.datetime_CAPI)
    with pytest.raises(TypeError, match="capsule called b'datetime"):
        tensors.library.describe(torch.ones(1))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(), (3, 0, 2), (2, 1, 5)])
@pytest.mark.parametrize("is_inference", [False, True])
def test_the_direct_allocator_is_torch_empty(shape, is_inference):
    with torch.inference_mode(is_inference):
        made = (
            internals.allocator(0)(shape, dense_strides(shape), torch.bfloat16),
            torch.empty(shape).bfloat16().cuda(),
        )
    ours, theirs = ((y.shape, y.stride(), y.dtype, y.device, y.is_inference()) for y in made)
    assert ours == theirs


@pytest.mark.gpu
def test_the_raw_stream_is_the_current_one():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert (
            internals.current_stream(0) == internals.public_current_stream(0) == stream.cuda_stream
        )


def in_a_dual_level(function, x):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "watch",
    [
        lambda function, x: jit_trace(function, x, check_trace=False),
        lambda function, x: make_fx(function)(x),
        lambda function, x: make_fx(function, pre_dispatch=True)(x),
        lambda function, x: torch.vmap(function)(x),
        lambda function, x: torch.func.functionalize(function)(x),
        lambda function, x: function(x.as_subclass(type("Odd", (torch.Tensor,), {}))),
        in_a_dual_level,
    ],
)
def test_a_watched_tensor_is_not_plain(watch):
    seen = []

    def function(x):
        seen.append(internals.is_plain(x))
        return x + 1

    function(torch.ones(2))
    watch(function, torch.ones(2))
    assert seen == [True, False]


@on_each_device
@pytest.mark.parametrize(
    "hidden", [".", "_is_[^f]|storage|version|hooks|_cuda|_set_fwd"], ids=["all", "conveniences"]
)
def test_missing_private_names_cost_only_speed(device, hidden):
    code = f"""
        import pkgutil, re, sys, pytest

        def resolve_name(name, resolve=pkgutil.resolve_name):
            if name.startswith("torch.") and ":" in name and re.search("{hidden}", name):
                raise AttributeError(name)
            return resolve(name)

        pkgutil.resolve_name = resolve_name
        from cuperm._backends.torch import internals
        print(internals.HAS_NATIVE_AUTOGRAD)
        files = ["torch/test_derivatives", "torch/test_tensors_without_memory"]
        files += ["torch/test_scatter_derivatives"]
        picked = "test_eager or memory or overwritten or exactly or compiled_autograd_follows"
        picked += " or only_the_last or overwrites_its_inputs"
        picked += " or test_maps_and_given and (functionalize or hessian or jvp and of)"
        files = ["{ROOT}/tests/%s.py" % name for name in (*files, "api/test_hard_inputs")]
        status = pytest.main([*files, "-xq", "-k", "{device} and (%s)" % picked])
        print(int(status))
    """
    printed = run_python(code).splitlines()
    assert (printed[0], printed[-1]) == (str(hidden != "."), "0"), "\n".join(printed[-40:])
