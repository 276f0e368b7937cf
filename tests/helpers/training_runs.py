"""Eight steps under a launcher, and the same steps in a plain loop."""

import contextlib

import torch
import torch.distributed as dist
from ranks import values
from support import error, tokens

STEPS, BATCH, RATE = 8, 2, 0.1


def ranks():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def rows():
    return [{"input_ids": each, "labels": each} for each in tokens(STEPS * BATCH * ranks()[1], 9)]


def batch(step):
    """The one that a sequential sampler gives this rank."""
    rank, size = ranks()
    return tokens(STEPS * BATCH * size, 9)[(step * size + rank) * BATCH :][:BATCH]


def optimizer_for(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], RATE, momentum=0.5)


def trained(model):
    return torch.cat([values(each).detach().float().flatten() for each in model.parameters() if each.requires_grad])


def plain_loop(model, autocast=False):
    """Returns this rank's losses, and how far the weights have moved. It averages the gradients that no mesh does."""
    optimizer, losses, start = optimizer_for(model), [], trained(model)
    for step in range(STEPS):
        with torch.autocast("cpu", torch.bfloat16) if autocast else contextlib.nullcontext():
            loss = model(batch(step), labels=batch(step)).loss
        loss.backward()
        for each in (each.grad for each in model.parameters() if each.requires_grad and dist.is_initialized()):
            if not hasattr(each, "device_mesh"):
                dist.all_reduce(each.div_(dist.get_world_size()))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses), trained(model) - start


def assert_same_run(got, want, what="the losses"):
    assert error(got, want) < 1e-4, f"{what} differ from a plain loop's by {error(got, want)}"


def trainer_for(build, folder, **options):
    """The model is built after the arguments, which put a DeepSpeed config in force."""
    import transformers

    settings = {"max_steps": STEPS, "save_steps": STEPS - 2, "per_device_train_batch_size": BATCH, "use_cpu": True}
    settings |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0, "logging_steps": 1}
    settings |= {"train_sampling_strategy": "sequential", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **settings | options)
    how = (torch.optim.SGD, {"lr": RATE, "momentum": 0.5})
    return transformers.Trainer(
        build(), arguments, train_dataset=rows(), eval_dataset=rows()[:4], optimizer_cls_and_kwargs=how
    )


def losses_of(trainer):
    return torch.tensor([each["loss"] for each in trainer.state.log_history if "loss" in each])


def averaged(losses):
    if dist.is_initialized():
        dist.all_reduce(losses := losses / dist.get_world_size())
    return losses
