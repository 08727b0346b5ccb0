"""The models that an attached script ships are those that it would have shipped alone."""

import csv
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import framework_scripts
import pytest
import torch
from framework_scripts import Case, Rows, both
from processes import cli, die, first_time
from safetensors.torch import load_file
from test_attach import _entries
from training import assert_equal, assert_exact, events, files_in, status

import onward
from onward.rundir import fresh

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def ships_an_early_model(framework, **changes):
    """The worst score counts as the best, so that the best model is not the last."""
    options = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    options = options | {"save_total_limit": 2} if framework == "transformers" else {"ships": "max"}
    return Case(framework, options=options, **changes)


def models_in(folder):
    found = dict.fromkeys(files_in(folder))
    for name in found:
        if name.endswith(".safetensors"):
            found[name] = load_file(Path(folder, name))
        elif name.endswith(".ckpt"):
            found[name] = torch.load(Path(folder, name), weights_only=False)["state_dict"]
    return found


@both
@pytest.mark.quick("transformers")
def test_on_ever_new_machines_the_script_ends_with_its_best_model_and_its_rotation(scripts, framework, monkeypatch):
    case, url = ships_an_early_model(framework), Path("mirror").absolute().as_uri()
    alone = scripts.alone(case)
    assert alone["best"] in ("checkpoint-4", "epoch=0-step=4.ckpt")
    monkeypatch.setenv("ONWARD_MIRROR", url)
    troubled = case.attached(every=1, trouble={6: "stop", 5: "stop", 7: "kill"})
    for _ in range(3):
        assert scripts.attempt(troubled).code in (-signal.SIGKILL, 128 + signal.SIGTERM)
        for name in ("out", "run"):
            shutil.rmtree(name)
    assert_equal(scripts.result(troubled), alone)
    assert_equal(models_in("out"), models_in("alone"))
    assert_exact()
    cli("export", url, "best.pt", *["--which", "best"] * (framework == "lightning")).ok()
    exported = {key.removeprefix("network."): value for key, value in torch.load("best.pt").items()}
    assert torch.equal(exported["table.weight"], alone["table.weight"])


@both
@pytest.mark.quick("lightning")
def test_a_rewind_a_fork_and_a_fresh_start_cost_no_model(scripts, framework, monkeypatch):
    case = ships_an_early_model(framework).attached(every=1)
    case.attach["keep"] = 30
    first, models = scripts.result(case), models_in("out")
    cli("fork", "run", "other", "--step", 2).ok()
    scripts.result(replace(case, rate=0.1).attached("other"))
    assert_equal(models_in("out"), models)
    assert models_in("other/files/out").keys() >= {name for name in models if "last" in name or "-18/" in name}
    cli("rewind", "run", 10, "--yes").ok()
    assert_equal(scripts.result(case), first)
    assert_equal(models_in("out"), models)
    monkeypatch.setenv(fresh.FRESH, "a token")
    scripts.result(replace(case, rate=0.1))
    (old,) = Path().glob("run-replaced-*")
    assert_equal(models_in(old / "set-aside/files/out"), models)
    assert not events("run", "resumed")


@both
@pytest.mark.quick("lightning")
def test_a_finished_run_is_not_passed_off_as_one_with_other_settings(scripts, framework):
    case = Case(framework, epochs=1, patience=5).attached()
    scripts.result(case)
    os.remove("result.pt")
    before = files_in("out")
    clipping = {"max_grad_norm" if framework == "transformers" else "gradient_clip_val": 0.01}
    for edit in ({"rate": 0.02}, {"options": clipping}, {"patience": 6}):
        ended = scripts.attempt(replace(case, **edit))
        assert ended.code == 3 and "--fresh" in ended.err and not os.path.exists("result.pt")
    assert files_in("out") == before


def _sweep(case):
    onward.attach("run", every=1)
    for limit in (0.01, 0.1, 10.0):
        if not os.path.exists(f"{limit}.pt"):
            name = "max_grad_norm" if case.framework == "transformers" else "gradient_clip_val"
            framework_scripts.script(replace(case, options={name: limit}, trouble={4: "kill"} if limit > 1 else {}))
            os.rename("result.pt", f"{limit}.pt")


@both
@pytest.mark.quick("lightning")
def test_a_sweep_in_one_output_folder_that_passes_over_its_finished_trials(scripts, framework):
    case = Case(framework, epochs=1)
    assert scripts.call(_sweep, case).code == -signal.SIGKILL
    scripts.call(_sweep, case).ok()
    name = "max_grad_norm" if framework == "transformers" else "gradient_clip_val"
    alone = scripts.alone(replace(case, options={name: 10.0}))
    assert torch.equal(torch.load("10.0.pt")["table.weight"], alone["table.weight"])
    assert [status(run)["restarts"] for run in ("run", "run/run-2", "run/run-3")] == [0, 0, 1]


def _logs_early_and_late():
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            if self.global_step == 4 and first_time("killed"):
                die()
            self.log("loss", loss := self.network(**batch)["loss"])
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    onward.attach("run", every=3)
    (module := Module()).network = framework_scripts.Network(case := Case(""))
    loggers = [lightning.pytorch.loggers.CSVLogger("csv"), lightning.pytorch.loggers.TensorBoardLogger("out")]
    for logger in loggers:
        logger.log_hyperparams({"note": "before the fit"})
    trainer = lightning.Trainer(max_epochs=1, logger=loggers, log_every_n_steps=1, enable_checkpointing=False)
    trainer.fit(module, torch.utils.data.DataLoader(Rows(case), 4))
    for logger in loggers:
        logger.log_metrics({"loss": 0.0}, 6)
        logger.finalize("success")


def test_loggers_that_are_used_before_and_after_the_training_have_each_row_once_in_one_run(scripts):
    assert scripts.call(_logs_early_and_late).code == -signal.SIGKILL
    scripts.call(_logs_early_and_late).ok()
    (file,) = Path("csv").rglob("metrics.csv")
    assert [int(row["step"]) for row in csv.DictReader(file.read_text().splitlines())] == list(range(7))
    assert _entries("loss") == list(range(7))


def _fine_tune_with_a_tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "on": 1, "ward": 2}, "?"))
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=3, n_embd=8, n_layer=1, n_head=1))
    onward.attach("run")
    transformers.Trainer(
        model, transformers.TrainingArguments("out", max_steps=2, report_to=[], use_cpu=True),
        train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}] * 8,
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?"),
    ).train()  # fmt: skip


def test_an_export_has_the_tokenizer(scripts):
    scripts.call(_fine_tune_with_a_tokenizer).ok()
    assert "no tokenizer" not in cli("export", "run", "shipped").ok().err
    shipped, own = files_in("shipped"), files_in("out/checkpoint-2")
    assert [shipped[name] == own[name] for name in ("tokenizer.json", "tokenizer_config.json")] == [True, True]
