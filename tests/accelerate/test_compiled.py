"""`accelerate` with torch.compile: its hook, its caches, its rule, and Inductor's own code."""

import threading
from importlib.util import find_spec

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

import cuperm
from cuperm._accelerate import overrides
from cuperm._accelerate.inductor import hook
from tests.accelerate.compiling import Compiled, assert_as_eager, numbers, with_gradients
from tests.helpers import run_python, with_kernels

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def layer(x, ends):
    terms = x[ends[0]]
    return torch.zeros_like(x).scatter_add(0, ends[1, :, None].expand_as(terms), terms)


def network(x, w, ends):
    hidden = layer(x, ends).clamp(-2, 2)
    return x.index_add(0, ends[1], hidden[ends[0]] * w[:, None])


def graph(device, nodes=11, edges=150, width=8, dtype=torch.float32):
    x, w = numbers(device, nodes, width, dtype=dtype), numbers(device, edges, dtype=dtype)
    return x, w, torch.randint(nodes, (2, edges), device=device)


@pytest.fixture
def calls(monkeypatch):
    """Those of compiled graphs, which go on after `off`."""
    made = []
    monkeypatch.setattr(overrides, "count", made.append)
    return made


@with_kernels
def test_one_graph_serves_all_sizes(device):
    compiled = Compiled(network, device, generates=True, dynamic=True)
    for sizes in (11, 150, 8), (7, 20, 4), (300, 9000, 12), (5000, 200, 3):
        assert_as_eager(compiled, network, *graph(device, *sizes))
    assert compiled.graphs == 2
    assert compiled.calls["sort source"] == 2


@with_kernels
def test_the_number_of_edges_may_depend_on_the_data(device):
    def without_loops(x, w, ends):
        kept = ends[0] != ends[1]
        return network(x, w.detach()[kept], ends[:, kept])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = Compiled(without_loops, device, generates=device == "cuda")
        x, w, ends = graph(device)
        for each in ends, ends[[0, 0]]:
            assert_as_eager(compiled, without_loops, x, w.detach(), each)
    assert compiled.calls["sum source"] == 2


@with_kernels
def test_a_target_is_updated_in_place_after_it_has_been_read(device):
    def update(table, rows, index):
        before = table * 2
        table.index_add_(0, index, rows)
        return before + table

    table, rows = (numbers(device, n, 8, grad=False) for n in (11, 150))
    compiled = Compiled(update, device, generates=True)
    assert_as_eager(compiled, update, table, rows, torch.randint(11, (150,), device=device))
    assert compiled.calls == {"sum_into": 1}


def offset_input(table, rows, index):
    return table.index_add(0, index, rows)


def offset_view(table, rows, index):
    doubled = torch.cat([table, table]).cumsum(0)
    return doubled[3:].index_add(0, index, rows), doubled


def overwritten_later(table, rows, index):
    total = table.scatter_add(0, index[:, None].expand_as(rows), rows)
    table.copy_(rows[:11])
    return total


@with_kernels
@pytest.mark.parametrize("function", [offset_input, offset_view, overwritten_later])
def test_a_sum_that_is_not_in_place_leaves_its_target_alone(device, function):
    table, rows = (numbers(device, n, 8, grad=False) for n in (16, 150))
    table = table[5:] if function is offset_input else table[:11].clone()
    compiled = Compiled(function, device, generates=True)
    assert_as_eager(compiled, function, table, rows, torch.randint(11, (150,), device=device))
    assert compiled.calls == {"sum_onto_copy": 1}


@with_kernels
def test_a_forward_sort_does_not_wait_for_a_gradient(device):
    def normalized(x, ends):
        degrees = x.new_zeros(len(x)).index_add(0, ends[0], x.new_ones(ends.shape[1]))
        return torch.zeros_like(x).index_add(0, ends[1], (x * degrees[:, None])[ends[0]])

    assert_as_eager(
        compiled := Compiled(normalized, device, dynamic=True), normalized, *graph(device)[::2]
    )
    assert compiled.calls["sort"] == 1


@with_kernels
def test_a_size_may_be_a_difference_that_depends_on_the_data(device):
    def tail(x, ends):
        first = (ends[0] > 5).sum().item()
        torch._check(first >= 0), torch._check(first <= ends.shape[1])
        return x[ends[1, first:]]

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_as_eager(compiled := Compiled(tail, device, dynamic=True), tail, *graph(device)[::2])
    assert compiled.calls["take"] == 1


class Counting(CustomGraphPass):
    runs = 0

    def __call__(self, graph):
        assert not any("cuperm" in str(node.target) for node in graph.nodes)
        self.runs += 1

    def uuid(self):
        return "counting"


@with_kernels
@pytest.mark.parametrize("as_option", [False, True])
def test_a_programs_own_pass_runs_first_and_keeps_its_place(device, as_option):
    theirs, (x, _, ends) = Counting(), graph(device)
    setting = {hook.OPTION: theirs}
    with (
        cuperm.accelerate(force=True) as switch,
        config.patch(force_disable_caches=True),
        config.patch({} if as_option else setting),
    ):
        y = torch.compile(layer, options=setting if as_option else None)(x.detach(), ends)
        assert getattr(config, hook.OPTION) is (None if as_option else theirs)
    assert (theirs.runs, switch.taken["aten::scatter_add"]) == (1, 1)
    assert torch.equal(y, layer(x, ends))


def test_the_cache_key_has_the_programs_pass_and_the_switch():
    from cuperm._accelerate.inductor.graph_pass import GraphPass

    settings = (None, False), (None, True), (Counting(), False), ([Counting()] * 2, False)
    assert len({repr(GraphPass(*each).uuid()) for each in settings}) == 4
    assert GraphPass(print, False).uuid() is None


@with_kernels
def test_the_caches_keep_both_kinds_of_graph_apart(device, calls, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, _, ends = graph(device)

    def step(is_on):
        """The switch is the other way round while the backward pass is compiled."""
        torch.compiler.reset()
        calls.clear(), counters.clear()
        switch = cuperm.accelerate(force=True)
        if not is_on:
            switch.off()
        y = torch.compile(layer)(x, ends)
        switch.off() if is_on else (switch := cuperm.accelerate())
        (gradient,) = torch.autograd.grad(y.sum(), x)
        switch.off()
        assert torch.equal(gradient[:, 0], ends[0].bincount(minlength=len(x)).float())
        return len(set(calls) - {"aten::clone"}), counters["aot_autograd"]["autograd_cache_hit"]

    assert [step(is_on) for is_on in (False, True, False, True)] == [(0, 0), (2, 0), (0, 1), (2, 1)]


@with_kernels
def test_compiled_code_stays_as_it_is_until_a_reset(device, calls):
    x, _, ends = graph(device)
    compiled, wanted = torch.compile(layer), layer(x := x.detach(), ends)
    compiled(x, ends)
    with cuperm.accelerate(force=True):
        compiled(x, ends)
        assert "aten::scatter_add" not in calls
        torch.compiler.reset()
        thread = threading.Thread(target=compiled, args=(x, ends))
        thread.start(), thread.join()
    calls.clear()
    assert torch.equal(compiled(x, ends), wanted)
    assert calls == ["aten::scatter_add"]


@with_kernels
@pytest.mark.parametrize("missing", ["BACKEND", "OPTION"])
def test_without_the_hook_it_says_so_once(device, missing, monkeypatch, recwarn):
    backend = getattr(torch, hook.BACKEND)
    monkeypatch.setattr(
        backend, "__call__", getattr(backend.__call__, "__wrapped__", backend.__call__)
    )
    monkeypatch.setattr(hook, "install", hook.install.__wrapped__)
    monkeypatch.setattr(hook, missing, f"renamed_{missing}_{device}")
    for _ in range(2):
        compiled = Compiled(network, device)
        assert_as_eager(compiled, network, *graph(device))
        assert not compiled.calls
    assert sum("leaves compiled code as it is" in str(each.message) for each in recwarn) == 1


@with_kernels
def test_small_calls_stay_inductors(device):
    compiled = Compiled(network, device, force=False)
    assert_as_eager(compiled, network, *graph(device))
    assert not (compiled.calls or compiled.taken)


def mean(values, targets):
    count = values.new_zeros(500).scatter_add(0, targets, values.new_ones(len(targets)))
    return values.new_zeros(500, values.shape[1]).index_add(0, targets, values) / count[:, None]


@with_kernels
@pytest.mark.parametrize("first", [100, 1000, 40_000])
def test_a_16_bit_sum_and_its_count_go_the_same_way_as_the_input_grows(device, first):
    compiled = Compiled(mean, device, force=False, dynamic=True)
    targets = torch.zeros(40_000, dtype=torch.int64, device=device)
    compiled(torch.ones(first, 4, dtype=BF16, device=device), targets[:first].clone())
    assert compiled.calls["sum"] == (2 if first == 40_000 else 0)
    assert not any(each.target is torch.ops.aten.index_add.default for each in compiled.nodes)
    (y,), *_ = compiled(torch.ones(40_000, 4, dtype=BF16, device=device), targets)
    assert y[0].tolist() == [1] * 4


@pytest.mark.gpu
def test_large_sums_are_taken_and_never_stored():
    inputs = graph("cuda", 100_000, 2_000_000, 128)
    compiled = Compiled(network, "cuda", force=False)
    assert_as_eager(compiled, network, *inputs)
    assert compiled.taken.total() == 4
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(*inputs)
    assert torch.cuda.max_memory_allocated() - before < 2_000_000 * 128 * 4


@pytest.mark.gpu
def test_reduce_overhead_replays_with_new_indices():
    compiled = torch.compile(network, mode="reduce-overhead", fullgraph=True)
    counters.clear()
    with cuperm.accelerate(force=True) as switch:
        for _ in range(5):
            inputs, before = graph("cuda", 1000, 20_000), switch.taken.total()
            torch.compiler.cudagraph_mark_step_begin()
            got = with_gradients(compiled, *inputs)
            calls = switch.taken.total() - before
            torch.testing.assert_close(got, with_gradients(network, *inputs), rtol=0, atol=0)
            del got
    assert (calls, counters["inductor"]["cudagraph_skips"]) == (0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("layers", [1, 2])
def test_a_bad_index_fails_on_the_device(layers):
    code = f"""
        import os, torch, cuperm
        def network(x, ends):
            for _ in range({layers}):
                x = torch.zeros_like(x).scatter_add(0, ends[1], x[ends[0]])
            return x
        x, ends = torch.ones(9, device="cuda"), torch.randint(9, (2, 100), device="cuda")
        ends[{layers - 1}, 50] = 9
        cuperm.accelerate(force=True)
        try:
            torch.compile(network)(x, ends)
            torch.cuda.synchronize()
        except Exception as error:
            print(error, flush=True)
        os._exit(0)
    """
    assert "device-side assert" in run_python(code)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["GraphSAGE", "GAT", "GCN"])
def test_compiled_graph_models_have_torchs_gradients(name):
    if not find_spec("torch_geometric"):
        pytest.skip("needs torch_geometric")
    code = f"""
        import torch, cuperm
        from cuperm._commands.bench import known_models
        torch.manual_seed(0)
        with torch.device("cuda"):
            step = known_models.graph_network("{name}", 50_000, 1_000_000)
        wanted = torch.cat([each.flatten() for each in step()])
        with cuperm.accelerate(force=True) as switch:
            got = torch.cat([each.flatten() for each in torch.compile(step)()])
        assert switch.taken["aten::scatter_add"] >= 3
        print(float((got - wanted)[1:].norm() / wanted[1:].norm()))
    """
    assert float(run_python(code)) < 0.05
