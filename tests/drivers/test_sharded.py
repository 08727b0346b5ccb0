"""DeepSpeed and FSDP on two CPU ranks: a full disk under the script's own checkpoints, and `onward export`."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import sharded_on_cpu
import torch
from bucket import url_of
from framework_scripts import Case, both, script
from processes import cli
from training import assert_equal, events, fill

import onward
from onward.drivers.framework import outputs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]
_needs = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"), reason="It needs deepspeed, which `make test-all` installs."
)


def under(*kinds):
    return pytest.mark.parametrize("sharding", [pytest.param(one, marks=[_needs] * ("zero" in one)) for one in kinds])


def _files(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def _saving(framework, sharding, **options):
    own = {"val_check_interval": 6, "limit_val_batches": 0}
    if framework == "transformers":
        own = {"save_strategy": "steps", "save_total_limit": 2}
    return Case(framework, rows=48, sharding=sharding, options=own | options)


@both
@under("fsdp", "fsdp2", "zero1", "zero3")
def test_the_script_s_checkpoints_are_passed_over_while_the_disk_is_full(scripts, framework, sharding, small_disk):
    case, disk = _saving(framework, sharding), small_disk("8m")
    full = case.attached(output=str(disk / "out"), trouble={5: "fill", 15: "free"})
    result = scripts.result(full, 2)
    assert "The disk has no room for" in scripts.said and not events("run", "crashed")
    assert_equal(result, scripts.alone(case, 2))
    assert [name for name in _files(disk / "out") if "checkpoint-4/" not in name] == [
        name for name in _files("alone") if "checkpoint-12/" not in name and "checkpoint-4/" not in name
    ]


def _second_rank_has_no_room(case):
    """Only its own shard fails, as where machines have disks of their own."""
    real = torch.save

    def save(state, path, **options):
        fails = os.environ["RANK"] == "1" and "optim_states" in str(path) and "checkpoint-4/" not in str(path)
        return real(state, "/dev/full" if fails else path, **options)

    torch.save = save
    script(case)


@under("zero2")
def test_one_rank_s_failure_keeps_the_last_whole_checkpoint_from_rotation(scripts, sharding):
    case = _saving("transformers", sharding, save_total_limit=1).attached()
    scripts.call(_second_rank_has_no_room, case, ranks=2).ok()
    assert os.listdir("out") == ["checkpoint-4"] and Path("out/checkpoint-4/latest").read_text() == "global_step4"


def _freed_once_it_waits(case):
    say = outputs.say
    outputs.say = lambda text: (say(text), Path(case.output).with_name("ballast").unlink(missing_ok=True))
    script(case)


@_needs
@pytest.mark.parametrize(
    ("framework", "sharding"), [("transformers", "zero2"), ("lightning", "zero2"), ("lightning", "fsdp")]
)
def test_all_ranks_wait_for_room_for_the_best_model_and_halt_together(scripts, framework, sharding, small_disk):
    disk = small_disk("8m")
    best = {"metric_for_best_model": "loss", "load_best_model_at_end": True}
    case = _saving(framework, sharding, **(best if framework == "transformers" else {"limit_val_batches": 1}))
    fill(disk)
    ended = scripts.attempt(case.attached(output=str(disk / "out"), policy=onward.Policy(disk_wait=1)), 2)
    assert ended.code and "Free some, and run again" in ended.err and "out of step" not in ended.err
    ended = scripts.call(_freed_once_it_waits, case.attached(output=str(disk / "out")), ranks=2).ok()
    assert "Waiting up to" in ended.err
    assert_equal(torch.load("result.pt"), scripts.alone(case, 2))


def _fine_tune(sharding, lora, mirror):
    """Saves the weights as the library itself gathers them."""
    import peft
    import transformers

    onward.seed(0)
    sizes = {"n_embd": 9, "n_head": 3, "n_layer": 2, "n_positions": 7, "vocab_size": 13}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.save_pretrained(f"base-{os.environ['RANK']}")
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["c_attn"], modules_to_save=["ln_f"]))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(13, (16, 7))]
    options = sharded_on_cpu.trainer_options(sharding) | {"save_strategy": "no", "report_to": []}
    if sharding == "fsdp":
        options["fsdp_config"] |= {"min_num_params": 300}
    arguments = transformers.TrainingArguments("out", max_steps=3, learning_rate=0.05, **options)
    onward.attach("run", mirror=mirror)
    (trainer := transformers.Trainer(model, arguments, train_dataset=rows)).train()
    whole = sharded_on_cpu.whole_weights(trainer.model_wrapped)
    if os.environ["RANK"] == "0":
        torch.save(whole, "whole.pt")
    return trainer


def _saves_with_no_room_for_one_shard():
    trainer, real, say, full = _fine_tune("zero3", False, None), torch.save, outputs.say, [os.environ["RANK"] == "1"]
    torch.save = lambda state, path, **options: real(state, "/dev/full" if any(full) else path, **options)
    outputs.say = lambda text: (say(text), full.clear())
    trainer.save_model("final")


@_needs
def test_the_last_save_of_shards_that_are_not_gathered_waits_for_room(scripts):
    assert "no room for the model's shards" in scripts.call(_saves_with_no_room_for_one_shard, ranks=2).ok().err
    assert Path("final/latest").read_text() == "global_step3"
    assert [one.stat().st_size > 0 for one in Path("final").glob("*/*_states.pt")] == [True] * 4


def _logits(model):
    return model.eval()(torch.arange(7)[None]).logits


@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@under("fsdp", "zero2", "zero3")
def test_an_export_is_the_whole_model_and_opens_with_from_pretrained(scripts, sharding, lora):
    import peft
    import transformers

    scripts.call(_fine_tune, sharding, lora, url_of(), ranks=2).ok()
    cli("export", "run", "weights.pt").ok()
    assert_equal(dict(torch.load("weights.pt")), whole := torch.load("whole.pt"))
    shutil.rmtree("run")
    cli("export", url_of(), "folder").ok()
    model = transformers.GPT2LMHeadModel.from_pretrained("base-0" if lora else "folder")
    untrained = _logits(transformers.GPT2LMHeadModel.from_pretrained("base-0"))
    opened = _logits(model := peft.PeftModel.from_pretrained(model, "folder") if lora else model)
    model.load_state_dict(whole)
    assert torch.equal(opened, _logits(model)) and not torch.equal(opened, untrained)


def _fit(sharding):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 1))

        def training_step(self, batch):
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

        def on_train_end(self):
            torch.save(sharded_on_cpu.whole_weights(self.trainer.strategy.model), f"whole-{self.global_rank}.pt")

    onward.attach("run")
    options = {"accelerator": "cpu", "devices": 2, "logger": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(max_epochs=1, **options, **sharded_on_cpu.lightning_options(sharding))
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(16, 3), 4))


@under("fsdp", "zero3")
def test_a_lightning_module_is_exported_with_its_buffers_and_never_without_a_shard(scripts, sharding):
    scripts.call(_fit, sharding, ranks=2).ok()
    cli("export", "run", "weights.safetensors").ok()
    assert_equal(
        dict(sorted(safetensors.torch.load_file("weights.safetensors").items())),
        dict(sorted(torch.load("whole-0.pt").items())),
    )
    max(Path("run/checkpoints").glob("step-*/rank-1.safetensors")).unlink()
    refused = cli("export", "run", "other.pt")
    assert refused.code == 2 and "lacks a rank's shards" in refused.err and not os.path.exists("other.pt")
