"""Pins what is public. A change here breaks users' programs, unless it only adds."""

import dataclasses
import inspect

import framework
from framework import ops


def parameters(function):
    """Keyword-only ones follow a star."""
    words = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        words.append(name if parameter.default is parameter.empty else f"{name}={parameter.default!r}")
    return " ".join(word for word in words if word != "self")


def members(kind):
    public = {name: value for name, value in vars(kind).items() if not name.startswith("_")}
    return {name: parameters(value) if callable(value) else None for name, value in public.items()}


def fields(kind):
    return " ".join(field.name for field in dataclasses.fields(kind))


def test_the_names():
    wanted = "HeadraceError Owners Placement Request Schedule StepResult Streamed Trainer Turn ops stream"
    wanted += " DPO KTO ORPO SimPO Distill Reward Classify Scored SequenceObjective"
    assert sorted(framework.__all__) == sorted(wanted.split())
    assert all(getattr(framework, name) for name in framework.__all__)
    assert " ".join(ops.__all__) == (
        "adamw_ can_pin clear clear_ cuda_host fail_ instruction_sets is_cuda_host load pin_memory pinned_copy "
        "pinned_empty record_tensor record_tensors sync_device_ sync_tensor_ synchronize to_and_record"
    )


def test_the_trainer():
    assert parameters(framework.Trainer) == (
        "model optimizer example * loss=None count=None blocks=None micro_batch_size=None clip_norm=None "
        "precision=None compile=None swap='auto' gpu_memory=None host_memory=None schedule='looped' replicas=1 "
        "device='auto' share_gpu=False numa_bind=None objective=None"
    )
    assert members(framework.Trainer) == {
        "rank": None,
        "steps": None,
        "step": "batch lr=None",
        "evaluate": "batches loss=None",
        "figures": None,
        "predict": "batch",
        "log_probs": "batch",
        "with_reference": "batch",
        "weights": "",
        "state_dict": "",
        "save": "folder",
        "load": "folder",
        "export": "folder * merge=False overwrite=False tokenizer=None",
        "close": "",
    }
    assert fields(framework.StepResult) == "loss grad_norm targets skipped router_loss loss_scale overflowed"


def test_streaming():
    assert parameters(framework.stream) == "module example=None * device='cuda' gpu_memory=None"
    assert members(framework.Streamed) == {"plan": None, "clear": "", "close": ""}


def test_what_plug_ins_are_given_and_give():
    assert (
        fields(framework.Placement)
        == "resident direct held relayed early kept offloaded lookahead parts wave wave_start on_disk "
        "kept_matmuls kept_narrow previewed deferred"
    )
    assert (
        fields(framework.Request)
        == "profile layers allows_waves micro_batches early spare host_excess seconds may_spill room"
    )
    assert fields(framework.Schedule) == "turns one_stage"
    assert fields(framework.Turn) == "forward layers micro_batches"
    assert fields(framework.Owners) == "positions replicas"
