"""Other libraries' classes, known by name so that none of the libraries needs to be installed."""

TIMM_BATCH_NORM_ACT = "timm.layers.norm_act.BatchNormAct2d"
TIMM_SYNC_BATCH_NORM_ACT = "timm.layers.norm_act.SyncBatchNormAct"
TIMM_GROUP_NORM_ACT = "timm.layers.norm_act.GroupNormAct"
FROZEN_BATCH_NORM = "torchvision.ops.misc.FrozenBatchNorm2d"


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
