"""Runs under `torchrun` with two processes. Each case is compared with one plain process."""

import contextlib
import copy
import io
import os
import re

import pytest
import torch
import torch.distributed as dist
from blocks import Plain, Subclass
from helpers import Counted, engine_runs, gradients, is_freed, mlp, peak
from test_convert_residual import momentum, stack
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import invtorch
from benchmarks.overhead import Half
from invtorch import InversionError, InvertibleSequential, demo
from invtorch.nn import ActNorm, AdditiveCoupling

RANK = int(os.environ.get("RANK", 0))
forms = pytest.mark.parametrize("form", [AdditiveCoupling, Subclass])


@pytest.fixture(scope="module")
def kind(pytestconfig):
    """Of the one device that `--devices` names."""
    return pytestconfig.getoption("devices")


@pytest.fixture(scope="module", autouse=True)
def demo_output(kind):
    """The demo starts the process group, which is kept for the other tests."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.setattr("sys.argv", ["demo", "--depth", "1", "--steps", "3", "--device", kind])
        if kind == "cuda" and torch.cuda.device_count() == 1:  # NCCL refuses two ranks on a GPU of the same host.
            os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"rank-{RANK}")
        patch.setattr(dist, "destroy_process_group", lambda: None)
        demo.main()
    yield output.getvalue()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def mesh(kind):
    return init_device_mesh(kind, (2,))


def test_the_demo_reports_from_one_rank(demo_output):
    assert dist.get_world_size() == 2
    assert demo_output.count("loss before") == demo_output.count("step 3/3") == (RANK == 0)


def build(chain, form, depth=4, shared=False):
    torch.manual_seed(0)
    subnets = [(Counted(mlp(8)), mlp(8)) for _ in range(depth)]
    return chain(*(form(*subnets[index % 2 if shared else index]) for index in range(depth))).double()


def batches(count):
    torch.manual_seed(1)
    return torch.randn(count, 2, 6, 16, dtype=torch.float64)


@forms
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("find_unused", [False, True])
def test_ddp_with_accumulation(form, shared, find_unused):
    net, oracle = build(InvertibleSequential, form, shared=shared), build(nn.Sequential, Plain, shared=shared)
    if find_unused:
        net[1].unused, oracle[1].unused = (nn.Parameter(torch.ones(1, dtype=torch.float64)) for _ in range(2))
    ddp = DistributedDataParallel(net, find_unused_parameters=find_unused)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (net, oracle)]
    for step, x in enumerate(batches(6), 1):
        with ddp.no_sync() if step % 2 else contextlib.nullcontext():
            ddp(x[RANK].clone()).square().mean().backward()
        oracle(x.flatten(0, 1)).square().mean().backward()
        if step % 2 == 0:
            torch.testing.assert_close(gradients(net), gradients(oracle))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


@pytest.mark.parametrize("sharded", [False, True])
def test_actnorm_is_set_from_the_batch_of_all_ranks(sharded, mesh):
    layer, x = ActNorm(16).double(), batches(1)[0] * 3 + 1
    y = (fully_shard(layer, mesh=mesh) if sharded else DistributedDataParallel(layer))(x[RANK].clone())
    mean, std = x.mean((0, 1)), x.std((0, 1), correction=0)
    torch.testing.assert_close((layer.mean, layer.std, y), (mean, std, (x[RANK] - mean) / std))
    y.sum().backward()


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_ddp_with_batch_norm(norm, kind):
    if (norm, kind) == (nn.SyncBatchNorm, "cpu"):
        pytest.skip("it needs an accelerator")

    def run(chain, form):
        torch.manual_seed(0)
        net = chain(*(form(mlp(8, norm(16)), mlp(8)) for _ in range(3))).double()
        ddp = DistributedDataParallel(net)
        for x in batches(2):
            ddp(x[RANK]).square().mean().backward()
        return gradients(net), list(net.buffers())

    with engine_runs():
        actual = run(InvertibleSequential, AdditiveCoupling)
    torch.testing.assert_close(actual, run(nn.Sequential, Plain))


def shard(net, what, mesh, **options):
    for block in net:
        for module in {"subnetworks": [block.f, block.g], "blocks": [block], "both": [block.f, block.g, block]}[what]:
            fully_shard(module, mesh=mesh, **options)
    return fully_shard(net, mesh=mesh, **options)


shardings = pytest.mark.parametrize("what", ["blocks", "subnetworks", "both"])


@forms
@shardings
@pytest.mark.parametrize("reverse", [False, True])
def test_fsdp(form, what, reverse, mesh):
    net, oracle = shard(build(InvertibleSequential, form), what, mesh), build(nn.Sequential, Plain)

    def plain(x):
        for block in list(oracle)[::-1] if reverse else ():
            y1, y2 = x.chunk(2, 1)
            x2 = y2 - block.g(y1)
            x = torch.cat([y1 - block.f(x2), x2], 1)
        return x if reverse else oracle(x)

    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (net, oracle)]
    for x in batches(3):
        (net.reversed() if reverse else net)(x[RANK].clone()).square().mean().backward()
        plain(x.flatten(0, 1)).square().mean().backward()
        torch.testing.assert_close([each.full_tensor() for each in gradients(net)], gradients(oracle))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert [block.f.calls for block in net] == [6] * 4


@shardings
def test_fsdp_with_the_shards_on_the_host(what, mesh):
    def run(chain, form):
        policy = CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu")
        net, data = build(chain, form), batches(2)
        with torch.device("cpu"):
            shard(net, what, mesh, offload_policy=policy)
            for x in data:
                net(x[RANK].clone()).square().mean().backward()
        return [each.to_local() for each in gradients(net)]

    with engine_runs():
        actual = run(InvertibleSequential, AdditiveCoupling)
    torch.testing.assert_close(actual, run(nn.Sequential, Plain))


@pytest.mark.parametrize("sharded", [False, True])
def test_converted_blocks(sharded, mesh):
    oracle, x = copy.deepcopy(net := stack()), batches(1)[0, ..., :6]
    invtorch.convert.residual(net)
    for module in [*net, net] if sharded else ():
        fully_shard(module, mesh=mesh)
    parallel = net if sharded else DistributedDataParallel(net)
    with engine_runs():
        parallel(x[RANK].clone()).square().mean().backward()
    momentum(oracle, x.flatten(0, 1)).square().mean().backward()
    torch.testing.assert_close([each.full_tensor() if sharded else each for each in gradients(net)], gradients(oracle))


@shardings
def test_fsdp_memory_is_flat(what, mesh):
    def peak_at(depth):
        net, x = shard(build(InvertibleSequential, AdditiveCoupling, depth), what, mesh), torch.randn(8192, 16).double()
        return peak(lambda: net(x).square().mean().backward())

    assert peak_at(10) <= 1.018 * peak_at(4)


def test_fsdp_in_mixed_precision_is_exact(mesh):
    def run(mode):
        net = build(InvertibleSequential, lambda f, g: AdditiveCoupling(f, g, exact=True)).float()
        shard(net, "subnetworks", mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        with mode():
            net(batches(1)[0, RANK].float()).square().mean().backward()
        return [each.full_tensor() for each in gradients(net)]

    torch.testing.assert_close(run(contextlib.nullcontext), run(invtorch.disabled), rtol=0, atol=0)


def test_a_sharded_block_outside_its_own_backward_is_an_error(mesh):
    net = shard(build(nn.Sequential, AdditiveCoupling), "blocks", mesh)
    x = batches(1)[0, RANK].clone()
    y = net(x)
    with pytest.raises(InversionError, match="is sharded"):
        copy.copy(x)
    y.sum().backward()
    torch.testing.assert_close(x, batches(1)[0, RANK])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_blocks_under_the_older_fsdp(use_orig_params):
    def wrap(module):
        return FullyShardedDataParallel(module, device_id=torch.get_default_device(), use_orig_params=use_orig_params)

    net, oracle = (wrap(nn.Sequential(*map(wrap, build(nn.Sequential, form)))) for form in (AdditiveCoupling, Plain))
    with engine_runs():
        y = net(x := batches(1)[0, RANK].clone())
        with pytest.raises(InversionError, match=r"`(weight|bias)` is sharded"):
            copy.copy(x)
        y.square().mean().backward()
    oracle(batches(1)[0, RANK]).square().mean().backward()
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in (net, oracle)))


def test_a_replay_does_not_rewind_fsdp_itself(mesh):
    """Told that it is in forward again, FSDP would give up the weights that backward is about to use."""
    net, phases = shard(build(InvertibleSequential, AdditiveCoupling, 1), "subnetworks", mesh), io.StringIO()
    net[0].g.register_forward_pre_hook(lambda g, _: print(g._get_fsdp_state()._training_state.name, file=phases))
    net(batches(1)[0, RANK].clone()).sum().backward()
    assert phases.getvalue().split() == ["FORWARD", "PRE_BACKWARD"]


@forms
@pytest.mark.parametrize("why", ["accumulation", "shared", "grouped", "grouped blocks"])
def test_subnetworks_that_are_gathered_before_their_call(form, why, mesh):
    if (form, why) == (Subclass, "shared") and torch.__version__ < "2.11":
        pytest.skip("PyTorch 2.8 does not gather a shared module again in backward, for its own checkpoint either")
    net, oracle = (
        build(*each, shared=why == "shared") for each in [(InvertibleSequential, form), (nn.Sequential, Plain)]
    )
    units = {
        "accumulation": [each for block in net for each in (block.f, block.g)],
        "shared": [each for block in net[:2] for each in (block.f, block.g)],
        "grouped": [[block.f, block.g] for block in net],
        "grouped blocks": [list(net[:2]), list(net[2:])],
    }
    for unit in [*units[why], net]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=why != "shared")
    with engine_runs():
        for x, is_last in zip(batches(2), [False, True], strict=True):
            net.set_reshard_after_backward(is_last or why != "accumulation")
            net(x[RANK].clone()).square().mean().backward()
            oracle(x.flatten(0, 1)).square().mean().backward()
    torch.testing.assert_close([each.full_tensor() for each in gradients(net)], gradients(oracle))


def test_one_rank_may_read_what_a_sharded_subnetwork_would_have_to_rebuild(mesh):
    net, oracle = shard(build(nn.Sequential, AdditiveCoupling), "subnetworks", mesh), build(nn.Sequential, Plain)
    data, seen = batches(1)[0], []
    net[1].register_forward_hook(lambda layer, inputs, output: seen.append(output))
    with engine_runs():
        y = net(x := data[RANK].clone())
        assert not is_freed(x) and not is_freed(seen[0])
        y.square().mean().backward()
    oracle(data.flatten(0, 1)).square().mean().backward()
    torch.testing.assert_close([each.full_tensor() for each in gradients(net)], gradients(oracle))


def test_a_tolerance_warns_if_the_ranks_could_part(mesh):
    net = shard(build(InvertibleSequential, AdditiveCoupling), "subnetworks", mesh)
    net.tolerance = 1e-4
    with pytest.warns(invtorch.InversionWarning, match="each rank decides"):
        net(batches(1)[0, RANK]).sum().backward()


class Viewing(nn.Linear):
    def forward(self, x):
        self.transposed = self.weight.t()
        return (x @ self.transposed + self.bias).tanh()


@pytest.mark.filterwarnings("ignore:.*(each rank decides|the inverse is of no use)")
def test_a_sharded_subnetwork_that_holds_a_view_of_its_weight(mesh):
    def run(chain, form):
        torch.manual_seed(0)
        net = chain(*(form(Viewing(8, 8), Viewing(8, 8)) for _ in range(4))).double()
        net = shard(net, "subnetworks", mesh)
        for x in batches(2):
            net(x[RANK].clone()).square().mean().backward()
        return [each.full_tensor() for each in gradients(net)]

    with engine_runs():  # A tolerance of 0 has both ranks mend every step.
        actual = run(lambda *layers: InvertibleSequential(*layers, tolerance=0), AdditiveCoupling)
    torch.testing.assert_close(actual, run(nn.Sequential, Plain))


class LocalSyncBatchNorm(nn.SyncBatchNorm):
    """PyTorch's needs an accelerator."""

    forward, _check_input_dim = nn.BatchNorm1d.forward, nn.BatchNorm1d._check_input_dim


def test_so_does_one_around_sync_batch_norm():
    layers = (AdditiveCoupling(mlp(8, LocalSyncBatchNorm(16)), mlp(8)) for _ in range(2))
    net, x = InvertibleSequential(*layers, tolerance=1e-4).double(), batches(1)[0, RANK]
    with pytest.warns(invtorch.InversionWarning, match="each rank decides"):
        net(x).sum().backward()
    net.eval()(x).sum().backward()


class Loop(nn.Module):
    """Its functions lead to the whole module. A `decay` of 0.5 makes the inverse drift."""

    def __init__(self, decay):
        super().__init__()
        torch.manual_seed(0)
        self.f, self.decay = mlp(8).double(), decay

    def step(self, state, _):
        return (state[1], self.decay * state[0] + next(self.children())(state[1])), None

    def back(self, state, _):
        return (state[1] - next(self.children())(state[0])) / self.decay, state[0]

    def forward(self, x):
        return sum(invtorch.scan(self.step, self.back, x.chunk(2, 1), steps=80, tolerance=1e-10)[0])


def test_ranks_mend_on_their_own_in_a_loop_that_is_sharded_as_a_whole(mesh):
    net, oracle, data = fully_shard(Loop(0.5), mesh=mesh), Loop(0.5), batches(1)[0]
    with engine_runs():
        net(data[RANK]).square().mean().backward()
    state = data.flatten(0, 1).chunk(2, 1)
    for _ in range(80):
        state, _ = oracle.step(state, None)
    sum(state).square().mean().backward()
    torch.testing.assert_close([each.full_tensor() for each in gradients(net)], gradients(oracle))


def test_a_parameter_that_fsdp_ignores_is_still_watched(mesh):
    layer = build(InvertibleSequential, AdditiveCoupling, 1)
    bias = layer[0].g[0].bias
    fully_shard(layer[0].g, mesh=mesh, ignored_params={bias})
    y = fully_shard(layer, mesh=mesh, ignored_params={bias})(batches(1)[0, RANK])
    with torch.no_grad():
        bias += 1e-6
    with pytest.raises(InversionError, match="modified"):
        y.sum().backward()


def split_over_ranks(mesh, is_local=True):
    """A subnetwork under tensor parallelism. Each rank has its own rows of the input and of the output."""
    first, last = (
        ColwiseParallel(input_layouts=Shard(0), use_local_output=is_local),
        RowwiseParallel(output_layouts=Shard(0), use_local_output=is_local),
    )
    return parallelize_module(
        nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).double(), mesh, {"0": first, "2": last}
    )


class PlainHalves(nn.Sequential):
    def forward(self, a, b):
        for f in self:
            a, b = b, a + f(b)
        return a, b


def halves(*subnetworks):
    return InvertibleSequential(*map(Half, subnetworks), keep_input=False)


def parallel_gradients(build, mesh, is_local, weight_scale):
    torch.manual_seed(0)
    net = build(*(split_over_ranks(mesh, is_local) for _ in range(4)))
    streams = tuple(each.clone() for each in batches(2)[:, RANK, :, :8])
    streams = streams if is_local else tuple(DTensor.from_local(each, mesh, [Shard(0)]) for each in streams)
    weights = {name: weight_scale * each for name, each in net.named_parameters()} if weight_scale else {}
    sum(torch.func.functional_call(net, weights, streams)).square().sum().backward()
    return [each.full_tensor() for each in gradients(net)]


@pytest.mark.parametrize("weight_scale", [None, 1.5], ids=["own weights", "functional_call"])
@pytest.mark.parametrize("is_local", [True, False], ids=["plain streams", "DTensor streams"])
def test_tensor_parallelism(is_local, weight_scale, mesh):
    with engine_runs():
        actual = parallel_gradients(halves, mesh, is_local, weight_scale)
    torch.testing.assert_close(actual, parallel_gradients(PlainHalves, mesh, is_local, weight_scale))


def test_a_dtensor_stream_is_named_as_what_takes_the_memory(mesh):
    x = DTensor.from_local(torch.randn(512, 8, dtype=torch.float64), mesh, [Shard(0)])
    blocks = nn.Sequential(*(split_over_ranks(mesh, is_local=False) for _ in range(2)))
    invtorch.convert.residual(blocks)
    with pytest.warns(invtorch.InversionWarning, match="gets a DTensor.*use_local_output=True"):
        blocks(x)
    net = halves(*(split_over_ranks(mesh, is_local=False) for _ in range(8)))
    advice = " ".join(invtorch.diagnose(net, x, x.clone(), loss=lambda y: y[1].to_local().sum()).advice)
    assert re.search(r"kept \d+ KiB|kept [\d.]+ MiB", advice) and "`x.to_local()`" in advice
