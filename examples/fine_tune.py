"""Fine-tunes distilgpt2 on a stream of text, with accumulation. Needs `pip install transformers`."""

import sys
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import onward

NAME, STEPS, LENGTH = "distilbert/distilgpt2", 200, int(sys.argv[1]) if sys.argv[1:] else 128
tokenizer = AutoTokenizer.from_pretrained(NAME)


class Stream(IterableDataset):
    """It has no `state_dict`, so a resume reads it again up to the same place."""

    def __iter__(self):
        ids = []
        for line in (line for name in sorted(topics) for line in topics[name].splitlines(keepends=True)):
            ids += tokenizer.encode(line)
            while len(ids) >= LENGTH:
                yield torch.tensor(ids[:LENGTH])
                ids = ids[LENGTH:]


onward.seed(0)
model = AutoModelForCausalLM.from_pretrained(NAME).train()
for part in (model.transformer.wte, model.transformer.h[:4]):
    part.requires_grad_(False)
optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 5e-5)
scheduler = get_linear_schedule_with_warmup(optimizer, 10, STEPS)

with onward.Run("runs/fine-tune", {"model": model, "optimizer": optimizer, "scheduler": scheduler}) as run:
    for group in run.steps(DataLoader(Stream(), batch_size=2), STEPS, group=2):
        step = run.step(lambda ids: model(ids, labels=ids).loss, group, clip=1.0)
        scheduler.step()
        run.log(loss=step.loss)
