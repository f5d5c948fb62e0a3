"""Refuses ranks that would train different jobs. Each reads its own config and files, which may be on another disk."""

from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from framework.distributed.causes import listed
from framework.distributed.world import World
from framework.errors import require
from framework.job.identity import identity_of
from framework.job.prepare import Prepared
from framework.plan.plugins.plugin import plugin_of


def require_same_job(world: World, job: Prepared, identity: Mapping[str, Any] | None = None) -> None:
    """Compares the ranks' settings, data, model and plug-ins, and refuses any difference. Every rank calls this.

    Ranks must share more than a resumed run must (`identity.py`), but their budgets and paths may differ.
    """
    if world.size == 1:
        return
    config = job.config
    sections = {name: asdict(getattr(config, name)) for name in ("checkpoint", "train", "schedule")}
    plugins = {name: plugin_of(getattr(config, name)) for name in ("swap", "schedule", "objective")}
    facts = {
        **(identity_of(job) if identity is None else identity),
        "data.eval": [job.corpus.held_out.digest, *map(len, job.held_out_by_source.values())],
        "report.prompts": config.report.prompts,
        "report.max_new_tokens": config.report.max_new_tokens,
        "lora.merge": config.lora.merge,
        "The release of transformers": version("transformers"),
        "parallel.data": config.parallel.data,
        "swap": config.swap.name,
        "Whether swap.disk is set": config.swap.disk is not None,
        **{f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()},
        **{f"The module of {name}._target_": plugin and plugin.code for name, plugin in plugins.items()},
    }
    reports = world.gather(facts)
    for name in dict.fromkeys(name for report in reports for name in report):
        others = [rank for rank, report in enumerate(reports) if report.get(name) != reports[0].get(name)]
        require(
            not others,
            f"{name} differs between rank 0 and {listed(others)}. Give every machine the same command, the same files "
            "and the same versions.",
        )
