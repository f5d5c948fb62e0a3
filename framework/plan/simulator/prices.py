"""What each kind of action competes for, and the seconds that it would take alone."""

from enum import IntEnum, auto

from framework.plan.passes.slots import size_of
from framework.plan.passes.splitting import input_half_seconds
from framework.plan.profile import BundleProfile, Profile, Rates
from framework.plan.program import RELAYS, Action, Kind, Program, Role

ACTION_SECONDS = 1e-5  # the least that anything takes
_PREVIEW_STAGES = 3  # it goes up in pieces, between which other uploads get their turn
_MUON_BYTES = 54  # of state that AdamW would update while Muon's elementwise ops pass over one parameter
_MATRIX_SECONDS = 4e-4  # the least that Muon takes for a matrix, since it launches some forty kernels


class Resource(IntEnum):
    """What a stage of an action's work competes for: a direction of the link, the CPU, the device, or nothing."""

    OWN = auto()  # the lane's, which nothing competes for
    UP = auto()
    DOWN = auto()
    CPU = auto()
    DEVICE = auto()


Work = list[tuple[Resource, float]]  # stages, each with the seconds that it would take alone


def work_of(program: Program, action: Action, profile: Profile, rates: Rates) -> Work:
    """Returns the resources that an action uses in turn, each with the seconds that it would take alone."""
    kind = action.kind
    if kind is Kind.FETCH and action.index not in program.placement.resident:
        return [(Resource.UP, profile.bundles[action.index].shard_bytes / rates.upload)]
    if kind is Kind.PREVIEW:
        seconds = profile.bundles[action.index].state_bytes / rates.upload
        return [(Resource.UP, seconds / _PREVIEW_STAGES)] * _PREVIEW_STAGES
    if kind is Kind.RESTORE:
        return [(Resource.UP, size_of(action.reads[0], profile) / rates.upload)]
    if kind is Kind.OFFLOAD:
        return [(Resource.DOWN, size_of(action.writes[0], profile) / rates.download)]
    if kind is Kind.RELAY:
        bundle = profile.bundles[action.index]
        up = bundle.state_bytes / RELAYS
        down = (bundle.state_bytes - bundle.shard_bytes) / RELAYS  # the gradient does not come back
        on_device = [(Resource.DEVICE, _muon_seconds(bundle, rates) / RELAYS)] if bundle.matrices else []
        return [(Resource.UP, up / rates.upload), *on_device, (Resource.DOWN, down / rates.download)]
    if kind is Kind.UPDATE and profile.bundles[action.index].matrices:
        return [(Resource.DEVICE, _muon_seconds(profile.bundles[action.index], rates))]
    if kind in (Kind.UPDATE, Kind.MOMENTS, Kind.EARLY_UPDATE) and action.index not in program.placement.resident:
        bundle = profile.bundles[action.index]
        share = rates.half_update if action.index in program.placement.deferred else 1
        return [(Resource.CPU, share * (bundle.state_bytes + bundle.spared * bundle.shard) / rates.host_update)]
    return [(Resource.OWN, ACTION_SECONDS + _device_seconds(program, action, profile, rates))]


def _muon_seconds(bundle: BundleProfile, rates: Rates) -> float:
    """Returns the device's time for Muon's update of one shard."""
    kernels = bundle.update_flops / rates.newton_schulz + _MUON_BYTES * bundle.shard / rates.device_update
    return max(kernels, _MATRIX_SECONDS * len(bundle.matrices) / bundle.shards)


def _device_seconds(program: Program, action: Action, profile: Profile, rates: Rates) -> float:
    """Returns the time of an action that shares neither the host's link nor the CPU."""
    kind = action.kind
    if kind in (Kind.FORWARD, Kind.BACKWARD, Kind.LOSS):
        passes = profile.layers[action.index].cost(program.placement.saving(action.index)).passes
        tables = [
            b.owner for b in action.reads if b.role is Role.STORED_WEIGHTS and b.owner in program.placement.direct
        ]
        in_place = len(tables) * profile.layers[action.index + 1].input_bytes / rates.upload if tables else 0
        return in_place + (passes.forward if kind is Kind.FORWARD else passes.backward)
    if kind is Kind.BACKWARD_INPUT:
        return input_half_seconds(profile, action.index)
    if kind is Kind.UPDATE:
        return profile.bundles[action.index].state_bytes / rates.device_update
    if kind is Kind.FETCH:
        return profile.bundles[action.index].shard_bytes / rates.device_update
    if kind is Kind.READ:
        return profile.bundles[action.index].shard_bytes / rates.disk
    if kind is Kind.DECODE:
        first_user = profile.bundles[action.index].layers[0]
        whole = sum(profile.bundles[bundle].decoded_bytes for bundle in profile.bundles_of([first_user]))
        return profile.layers[first_user].decoding * profile.bundles[action.index].decoded_bytes / whole
    if kind in (Kind.SUM, Kind.FINISH):
        # An update both reads and writes each byte of state.
        return sum(size_of(buffer, profile) for buffer in action.reads + action.writes) / rates.device_update / 2
    if kind in (Kind.ACQUIRE, Kind.RELEASE):  # these only change where parameters point
        return 0.0
    raise NotImplementedError(f"The simulator has no price for the action {kind}")
