"""A frozen GroupedLinear's state: through files, filled in place, in pieces, and guarded against plain writes."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from cases import relative_error
from frozen_writes import PLAIN_WRITES
from reference import FP8, product, raw, rounded
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import grouped_fp8 as g8

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
SIZES = [5, 0, 7]
FOLDED = g8.Recipe("mxfp8", fold=True)
# With these K, the kernels' strides pad the data, the scales, or both. MXFP4 is never padded.
CASES = {name: (g8.Recipe(name), 360) for name in ("tensorwise", "rowwise", "blockwise")}
CASES |= {"mxfp8": (g8.Recipe("mxfp8"), 2880), "mxfp8-both": (g8.Recipe("mxfp8"), 200)}
CASES |= {"folded": (FOLDED, 360), "mxfp4": (g8.Recipe("mxfp4"), 96)}
ORDERS = [("weight", "weight_scale"), ("weight_scale", "weight")]


class Source:
    """A frozen module, and what any module must compute once it has loaded that one's state."""

    def __init__(self, recipe, k):
        self.recipe, self.k = recipe, k
        self.plain = self.new(frozen=False)
        self.plain.weight.data *= torch.logspace(0, 2, 24)[:, None]  # so that no other module has these scales
        self.module, self.x = copy.deepcopy(self.plain).freeze(), torch.randn(12, k)
        self.values = rounded(self.plain.weight, recipe, is_weight=True)
        self.expected = product(rounded(self.x, recipe), self.values, SIZES, self.plain.bias)
        self.strides = self.module.weight.stride(), self.module.weight_scale.stride()
        self.state = {key: value.clone() for key, value in self.module.state_dict().items()}

    def new(self, device="cpu", frozen=True):
        module = g8.GroupedLinear(3, self.k, 24, bias=True, recipe=self.recipe, device=device)
        return module.freeze() if frozen else module

    def assert_loaded(self, module):
        if module.weight_scale is None:
            assert relative_error(module.operand().cpu(), self.values) < 1e-6 and module.weight.requires_grad
            return
        assert relative_error(module(self.x.to(module.weight.device), sizes=SIZES).cpu(), self.expected) < 2e-3
        assert (module.weight.stride(), module.weight_scale.stride()) == self.strides
        with pytest.raises(RuntimeError, match="load_state_dict"):
            module.weight.copy_(torch.ones(module.weight.shape))


@pytest.fixture(params=CASES)
def source(request):
    return Source(*CASES[request.param])


@pytest.fixture
def padded():
    return Source(*CASES["mxfp8-both"])


@pytest.fixture
def safetensors():
    return pytest.importorskip("safetensors.torch")


@pytest.fixture
def through_a_file(safetensors, tmp_path):
    def save_and_load(state, device="cpu"):
        safetensors.save_file(state, tmp_path / "state")
        return safetensors.load_file(tmp_path / "state", device)

    return save_and_load


def addresses(module):
    return module.weight.data_ptr(), module.weight_scale.data_ptr()


def test_the_buffers_have_the_kernels_strides(source):
    is_dense = source.module.weight.is_contiguous() and source.module.weight_scale.is_contiguous()
    assert source.module.weight.stride(1) % 16 == 0 and is_dense == (source.recipe.name == "mxfp4")


@pytest.mark.parametrize("how", ["copied", "assigned", "meta", "to_empty"])
def test_through_safetensors(device, source, through_a_file, how):
    state = through_a_file(source.module.to(device).state_dict(), device)
    target = source.new(device if how in ("copied", "assigned") else "meta")
    target = target.to_empty(device=device) if how == "to_empty" else target
    before, assign = addresses(target), how in ("assigned", "meta")
    target.load_state_dict(state, assign=assign)
    assert assign or addresses(target) == before
    for module in (target, source.module):
        source.assert_loaded(module)


def test_save_model_and_load_model(source, safetensors, tmp_path):
    safetensors.save_model(torch.nn.Sequential(source.module), tmp_path / "state")
    safetensors.load_model(torch.nn.Sequential(target := source.new()), tmp_path / "state")
    source.assert_loaded(target)


def test_assigning_another_modules_state(source):
    (target := source.new("meta")).load_state_dict(source.module.state_dict(), assign=True)
    source.assert_loaded(target)


def test_released_pickles_save(through_a_file):
    cases = torch.load(Path(__file__).parents[1] / "release/fixtures/0.1.0/linear_modules.pt", weights_only=False)
    module = cases["mxfp8-frozen"]["module"]
    assert not module.weight_scale.is_contiguous()
    for key, value in through_a_file(module.state_dict()).items():
        assert torch.equal(raw(value), raw(getattr(module, key)))
    with pytest.raises(RuntimeError, match="load_state_dict"):
        module.weight.mul_(2)


@pytest.mark.parametrize("how", ["in place", "set_model_state_dict", "async"])
def test_through_a_distributed_checkpoint(source, how, tmp_path):
    if how == "async":
        dcp.async_save(source.module.state_dict(), checkpoint_id=tmp_path, no_dist=True).result()
    else:
        dcp.save(source.module.state_dict(), checkpoint_id=tmp_path)
    target = source.new()
    state = get_model_state_dict(target) if how == "set_model_state_dict" else target.state_dict()
    dcp.load(state, checkpoint_id=tmp_path)
    if how == "set_model_state_dict":
        set_model_state_dict(target, state)
    source.assert_loaded(target)


def write_by_expert(own, new):
    for index, expert in enumerate(new):
        own[index] = expert


WRITES = {
    "copy_": lambda own, new: own.copy_(new),
    "data": lambda own, new: own.data.copy_(new),
    "by expert": write_by_expert,
    "chunks": lambda own, new: torch._foreach_copy_(own.detach().chunk(3), new.chunk(3)),
    "bytes": lambda own, new: own.view(torch.uint8).copy_(new.view(torch.uint8)),
    "out": lambda own, new: torch.cat([new[:1], new[1:]], out=own),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("inference", [False, True])
def test_a_write_to_the_state_reaches_the_module(padded, write, inference):
    with torch.inference_mode(inference):
        target = padded.new()
        for key, own in target.state_dict().items():
            WRITES[write](own, padded.state[key])
        padded.assert_loaded(target)


@pytest.mark.parametrize("inference", [False, True])
def test_a_state_taken_earlier_follows_the_module(source, through_a_file, inference):
    """Otherwise it could pair new data, which is not padded, with old scales, which are."""
    with torch.inference_mode(inference):
        state = (target := source.new()).state_dict()
        target.load_state_dict(source.state)
        for key, value in through_a_file(state).items():
            assert torch.equal(raw(value), raw(source.state[key]))


def test_a_write_that_the_state_cannot_pass_on_is_refused(padded):
    with pytest.raises(ValueError, match="read-only"):
        padded.module.state_dict()["weight"].view(torch.uint8).numpy()[0] = 1
    with pytest.raises(RuntimeError, match="load_state_dict"):
        padded.module.state_dict()["weight"].copy_(padded.plain.weight)
    padded.assert_loaded(padded.module)


def test_copies_of_the_state_are_ordinary_tensors(source):
    torch.save(source.module.state_dict(), file := io.BytesIO())
    assert b"grouped_fp8" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for state in (loaded, copy.deepcopy(source.module.state_dict())):
        assert {type(value) for value in state.values()} == {torch.Tensor}
        (target := source.new()).load_state_dict(state)
        source.assert_loaded(target)


def test_copies_of_the_module(source):
    for module in (copy.deepcopy(source.module), copy.deepcopy(source.module).half().float()):
        module.bias = source.module.bias
        source.assert_loaded(module)
    torch.save(source.module, file := io.BytesIO())
    source.assert_loaded(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert b"FrozenWeight" not in pickle.dumps(source.module)


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize("kind", ["frozen", "trainable", "meta"])
def test_weight_and_scale_in_separate_calls(device, source, order, kind):
    target = source.new("meta" if kind == "meta" else device, frozen=kind != "trainable")
    model, options = torch.nn.Sequential(target), {"strict": False, "assign": kind == "meta"}
    first = source.state[order[0]].clone()
    result = model.load_state_dict({f"0.{order[0]}": first, "0.bias": source.state["bias"]}, **options)
    assert result.missing_keys == [f"0.{order[1]}"] and not result.unexpected_keys
    first.view(torch.uint8).zero_()  # as a loader that reuses its memory does
    for use in (target.operand, lambda: target(source.x.to(device), sizes=SIZES)):
        with pytest.raises(RuntimeError, match=f"{order[0]} without its {order[1]}; load that too"):
            use()
    assert not model.load_state_dict({f"0.{order[1]}": source.state[order[1]]}, **options).unexpected_keys
    source.assert_loaded(target)


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize("frozen", [False, True])
def test_unfolded_halves_into_a_folding_module(order, frozen):
    source = Source(FOLDED, 360)
    unfolded, target = g8.quantize_weight(source.plain.weight, "mxfp8"), source.new(frozen=frozen)
    state = {"weight": unfolded.data, "weight_scale": unfolded.scale, "bias": source.plain.bias}
    for key in (*order, "bias"):
        target.load_state_dict({key: state[key]}, strict=False)
    source.assert_loaded(target)


@pytest.mark.parametrize("key", ["weight", "weight_scale"])
def test_a_half_stops_compiled_calls_and_copies_until_a_whole_weight_comes(padded, key):
    target, offs = padded.new(), torch.tensor([5, 5, 12])
    torch.compiler.reset()
    compiled = torch.compile(target, backend="aot_eager")
    compiled(padded.x, offs)
    with pytest.raises(RuntimeError, match="Missing key"):
        torch.nn.Sequential(target).load_state_dict({f"0.{key}": padded.state[key], "0.bias": target.bias})
    for call in (compiled, copy.deepcopy(target)):
        with pytest.raises(RuntimeError, match="load that too"):
            call(padded.x, offs)
    target.load_state_dict(padded.plain.state_dict())
    padded.assert_loaded(target)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": torch.ones(3, 24, 8).to(FP8)}, r"must have shape \[3, 24, 360\], got \[3, 24, 8\]"),
        ({"weight": torch.ones(3, 24, 360, dtype=torch.int8)}, "got torch.int8"),
        ({"weight": torch.ones(3, 24, 300)}, r"must have shape \[3, 24, 360\], got \[3, 24, 300\]"),
        ({"weight_scale": torch.ones(3, 24)}, r"got \[3, 24\]"),
        ({"weight": torch.ones(3, 24, 360).to(FP8), "weight_scale": torch.ones(3, 24, 3)}, r"\[3, 1, 3\], got"),
    ],
)
def test_a_piece_that_does_not_fit_changes_nothing(state, message):
    source = Source(*CASES["blockwise"])
    with pytest.raises(RuntimeError, match=message):
        source.module.load_state_dict(state, strict=False)
    source.assert_loaded(source.module)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("assign", [False, True])
def test_a_loaded_scale_becomes_float32(dtype, assign):
    module, scale = g8.GroupedLinear(3, 64, 24).freeze(), torch.rand(3, 24).to(dtype)
    module.load_state_dict({"weight": torch.ones(3, 24, 64).to(FP8), "weight_scale": scale}, assign=assign)
    assert module.weight_scale.dtype == torch.float32 and torch.equal(module.weight_scale, scale.float())


def test_plain_writes_are_refused(source):
    for write in PLAIN_WRITES:
        with pytest.raises(RuntimeError, match="would ignore its scales; pass the new weight to load_state_dict"):
            write(source.module.weight, torch.ones(source.module.weight.shape, dtype=torch.bfloat16))
    source.assert_loaded(source.module)


def test_quantized_data_and_zeros_may_be_written(source):
    target = source.new()
    for key, value in source.state.items():
        getattr(target, key).data.copy_(value)
    source.assert_loaded(target)
    target.weight[0] = 0
    assert torch.equal(target(source.x, sizes=SIZES)[:5], target.bias[0].expand(5, -1))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_and_compiled(source, strict):
    arguments = source.x, torch.tensor([5, 5, 12])
    torch.compiler.reset()
    compiled = torch.compile(source.module, fullgraph=True, backend="aot_eager")
    for call in (compiled, torch.export.export(source.module, arguments, strict=strict).module()):
        assert relative_error(call(*arguments), source.expected) < 2e-3


@pytest.mark.parametrize("buffers", [False, True])
def test_offloaded_by_accelerate(padded, buffers):
    accelerate = pytest.importorskip("accelerate")
    options = {"execution_device": torch.device("cpu"), "offload_buffers": buffers}
    module = accelerate.cpu_offload(padded.module, **options)
    assert relative_error(module(padded.x, sizes=SIZES), padded.expected) < 2e-3
    with pytest.raises(ValueError, match="freeze before offloading"):
        accelerate.cpu_offload(padded.plain, **options).freeze()
