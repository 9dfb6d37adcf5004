"""`convert.residual` through the own `forward` of tiny, random models from transformers."""

import copy
import io
import runpy

import pytest
import simulation
import torch
from helpers import ROOT, engine_runs, large, peak, relative_error
from torch import nn

import invtorch
from invtorch import InversionError, InversionWarning, convert

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_:FutureWarning")

SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "initializer_range": 0.2}
TEXT = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 1, "use_cache": False}
WITH_DROPOUT = {"intermediate_size": 32, "hidden_dropout_prob": 0.1}
KINDS = {
    "gpt2": ("GPT2LMHeadModel", TEXT),
    "llama": ("LlamaForCausalLM", {**TEXT, "intermediate_size": 32, "attention_dropout": 0.1}),
    "bert": ("BertForMaskedLM", {**TEXT, **WITH_DROPOUT}),
    "vit": ("ViTForImageClassification", {**WITH_DROPOUT, "image_size": 8, "patch_size": 4}),
}
SETTINGS = {"float32": 1e-3, "bfloat16": 0.05, "autocast": 0.05, "frozen": 1e-3, "lora": 1e-5}  # and their tolerances


def build(name, **changes):
    kind = getattr(transformers, KINDS[name][0])
    return kind(kind.config_class(**{**SIZES, **KINDS[name][1], **changes})).train()


def batch_for(name):
    if name == "vit":
        return {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    ids = torch.randint(2, 32, (2, 7))
    return {"input_ids": ids, "labels": ids, "attention_mask": torch.tensor([[1] * 7, [1] * 4 + [0] * 3])}


def blocks_of(model):
    return next(each for each in model.modules() if isinstance(each, nn.ModuleList))


def outcome(model, batch, autocast=False):
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast("cpu", enabled=autocast):
        loss = model(**batch).loss
    loss.backward()
    return [loss.detach(), *(each.grad.clone() for each in model.parameters() if each.requires_grad)]


def with_momentum(model):
    """A copy in which hooks make the momentum network of the blocks."""

    def hook(block, args, y):
        nonlocal v
        v = 15 / 16 * (y - args[0]) + (0 if block is blocks[0] else v / 16)
        return args[0] + (v * 16 / 15 if block is blocks[-1] else v)

    blocks, v = blocks_of(twin := copy.deepcopy(model)), 0
    for block in blocks:
        block.register_forward_hook(hook)
    return twin


def with_lora(model, name):
    peft = pytest.importorskip("peft")
    options = {"r": 2, "lora_dropout": 0.1, "init_lora_weights": False, "fan_in_fan_out": name == "gpt2"}
    inner = [
        path for path, each in blocks_of(model).named_modules() if getattr(each, "weight", torch.ones(1)).ndim == 2
    ]
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=inner, **options))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", KINDS)
def test_training(name, setting):
    model, batch, autocast = build(name), batch_for(name), setting == "autocast"
    if setting == "bfloat16":
        model.bfloat16()
    elif setting == "frozen":
        blocks_of(model.requires_grad_(False))[1].requires_grad_()
    elif setting == "lora":
        model = with_lora(model, name).double()  # for a finer grid, since the oracle has none
    expected = outcome(with_momentum(model), batch, autocast)
    convert.residual(blocks_of(model))
    with engine_runs():
        actual = outcome(model, batch, autocast)
    assert relative_error(actual[1:], expected[1:]) < SETTINGS[setting]
    with invtorch.disabled():
        torch.testing.assert_close(actual, outcome(model, batch, autocast), rtol=0, atol=0)


def test_adapters_may_be_added_after_the_conversion():
    model, batch = build("llama"), batch_for("llama")
    handle = convert.residual(blocks_of(model))
    model = with_lora(model, "llama").double()
    with engine_runs():
        actual = outcome(model, batch)
    handle.remove()
    assert relative_error(actual[1:], outcome(with_momentum(model), batch)[1:]) < 1e-5


def experts_with_lora():
    peft = pytest.importorskip("peft")
    sizes = {**SIZES, **TEXT, "num_key_value_heads": 2, "intermediate_size": 32}
    config = transformers.MixtralConfig(**sizes, num_local_experts=3, experts_implementation="eager")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    return peft.get_peft_model(transformers.MixtralForCausalLM(config), lora).double().train()


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_lora_on_experts_saves_memory_with_the_setting_that_the_warning_names(monkeypatch):
    model, batch = experts_with_lora(), batch_for("llama")
    expected = outcome(with_momentum(model), batch)[1:]
    convert.residual(blocks_of(model))
    with engine_runs(fallback=True):
        outcome(model, batch)
        with pytest.warns(InversionWarning, match=r"torch.__future__.set_swap_module_params_on_conversion\(True\)"):
            assert relative_error(outcome(model, batch)[1:], expected) < 1e-5
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    with engine_runs():
        assert relative_error(outcome(model, batch)[1:], expected) < 1e-5


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.not_simulated("support in `from_pretrained`")
def test_generating_and_saving_need_nothing_from_us(name, tmp_path):
    model, batch = build(name, use_cache=True).eval(), batch_for(name)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 1}
    expected = model.generate(batch["input_ids"], **options).logits
    convert.residual(blocks_of(model))
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    for each in model, loaded:
        torch.testing.assert_close(each.generate(batch["input_ids"], **options).logits, expected, rtol=0, atol=0)


def test_hidden_states_and_attentions_are_returned_once_and_can_be_trained_on():
    def run(model):
        torch.manual_seed(1)
        result = model(**batch, output_hidden_states=True, output_attentions=True)
        loss = sum(each.square().mean() for each in (*result.hidden_states, *result.attentions))
        gradients = torch.autograd.grad(loss, [result.hidden_states[1], *blocks_of(model).parameters()])
        return result.hidden_states, result.attentions, gradients

    model, batch = build("gpt2", attn_implementation="eager"), batch_for("gpt2")
    convert.residual(blocks_of(model))
    with engine_runs():
        actual = run(model)
    with invtorch.disabled():
        torch.testing.assert_close(actual, run(model), rtol=0, atol=0)
    assert (len(actual[0]), len(actual[1])) == (4, 3)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_cache_left_on_is_refused(name):
    model, batch = build(name, use_cache=True), batch_for(name)
    convert.residual(blocks_of(model))
    with pytest.raises(InversionError, match="use_cache=False"):
        model(**batch)
    with pytest.raises(InversionError, match="use_cache=False"):
        blocks_of(model)[0](torch.ones(1, 2, 16), transformers.DynamicCache())
    with engine_runs():
        outcome(model, {**batch, "use_cache": False})


def test_an_encoder_that_is_told_to_use_a_cache_and_has_none():
    sizes = {"d_model": 16, "encoder_layers": 3, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=32, **sizes))
    model, batch = model.double().train(), batch_for("bart")
    expected = outcome(with_momentum(model), batch)
    convert.residual(model.model.encoder.layers)
    with engine_runs():
        assert relative_error(outcome(model, batch)[1:], expected[1:]) < 1e-5


def test_the_fix_for_a_cache_works_where_the_decoder_has_a_config_of_its_own():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 3, "num_heads": 2, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=32, **sizes)).train()
    model.config.use_cache, batch = False, batch_for("t5")
    convert.residual(model.decoder.block)
    with pytest.raises(InversionError, match=r"`config\.use_cache = False`.*`model\.decoder`"):
        model(**batch)
    model.decoder.config.use_cache = False
    with engine_runs():
        actual = outcome(model, batch)
    with invtorch.disabled():
        torch.testing.assert_close(actual, outcome(model, batch), rtol=0, atol=0)


def test_checkpointing_left_on_is_refused_before_and_after():
    model = build("llama")
    model.gradient_checkpointing_enable()
    with pytest.raises(InversionError, match="gradient_checkpointing_disable"):
        convert.residual(blocks_of(model))
    model.gradient_checkpointing_disable()
    convert.residual(blocks_of(model))
    model.gradient_checkpointing_enable()
    with pytest.raises(InversionError, match="gradient_checkpointing_disable"):
        model(**batch_for("llama"))


@pytest.mark.not_simulated("process group")
def test_a_stored_model_trains_in_ddp(process_group):
    model, batch = build("llama"), batch_for("llama")
    expected = outcome(with_momentum(model), batch)
    convert.residual(blocks_of(model))
    torch.save(copy.deepcopy(model), file := io.BytesIO())
    file.seek(0)
    wrapped = nn.parallel.DistributedDataParallel(torch.load(file, weights_only=False))
    for _ in range(2):  # the second pass fails if the first left a gradient unreduced
        with engine_runs():
            assert relative_error(outcome(wrapped, batch)[1:], expected[1:]) < 1e-3


@pytest.mark.cpu_only
def test_trainer(tmp_path):
    def train(model):
        options = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        options |= {"optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "disable_tqdm": True, "report_to": []}
        arguments = transformers.TrainingArguments(tmp_path, **options)
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        return [after - before for after, before in zip(model.parameters(), start, strict=True)]

    pytest.importorskip("accelerate")
    if hasattr(torch, simulation.NAME):
        pytest.skip("`Trainer` asks every accelerator's allocator for statistics, and the simulated one keeps none")
    model, rows = build("gpt2"), [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (8, 7))]
    start = [each.detach().clone() for each in model.parameters()]
    expected = train(with_momentum(model))
    convert.residual(blocks_of(model))
    with engine_runs():
        assert relative_error(train(model), expected) < 1e-3


def test_llama_takes_an_eighth_of_the_memory_per_block_that_checkpointing_takes():
    def peaks(depth):
        model, ids = build("llama", num_hidden_layers=depth, hidden_size=64), torch.randint(32, (large(2), 64))
        model.gradient_checkpointing_enable()
        theirs = peak(lambda: model(ids, labels=ids).loss.backward())
        model.gradient_checkpointing_disable()
        convert.residual(blocks_of(model))
        return torch.tensor([theirs, peak(lambda: model(ids, labels=ids).loss.backward())])

    theirs, ours = (peaks(6) - peaks(3)).tolist()
    assert 0 < ours <= theirs / 8 * 1.05


@pytest.mark.cpu_only
def test_the_example(capsys):
    pytest.importorskip("peft")
    example = runpy.run_path(str(ROOT / "examples" / "gpt2_lora.py"))
    model = build("gpt2").eval()
    text = (
        example["passages"](lambda text: transformers.BatchEncoding({"input_ids": list(text.encode()[:999])}), 24) % 32
    )
    torch.testing.assert_close(example["loss_of"](model, text[:3]), model(text[:3], labels=text[:3]).loss)
    with engine_runs():
        example["compare"](model, text, example["parse"](["--steps", "3"]))
    before, _, *rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    (plain, _, first), (_, _, second), (converted, _, third) = [map(float, row[1:]) for row in rows]
    assert first == second < float(before[-1]) and third == pytest.approx(first, abs=0.01) and converted < plain
