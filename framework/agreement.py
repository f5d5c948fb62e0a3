"""Refuses ranks that would train different jobs. Each reads its own config and files, which may be on another disk."""

from framework.errors import require
from framework.model.source import config_values
from framework.prepare import Prepared
from framework.runtime.causes import listed
from framework.runtime.world import World


def require_same_job(world: World, job: Prepared) -> None:
    """Every rank calls this. Budgets and paths may differ."""
    if world.size == 1:
        return
    config, model = job.config, job.chain.model
    sections = {
        name: vars(getattr(config, name))
        for name in ("checkpoint", "train", "lora", "optimizer", "lr_schedule", "schedule")
    }
    facts = {
        "data.train": job.corpus.train.digest,
        "data.eval": job.corpus.held_out.digest,
        "data.shuffle": config.data.shuffle,
        "data.pack": config.data.pack,
        "data.seq_len": config.data.seq_len,
        "model.router_loss": config.model.router_loss,
        "model.init": config.model.pretrained,
        "model.path": job.origin.fingerprint(),
        "the model's config": config_values(model),
        "swap": config.swap.name,
        **{f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()},
    }
    reports = world.gather(facts)
    for name, first in reports[0].items():
        others = [rank for rank, report in enumerate(reports) if report.get(name) != first]
        require(
            not others,
            f"{name} differs between rank 0 and {listed(others)}. Give every machine the same command, the same files "
            "and the same versions.",
        )
