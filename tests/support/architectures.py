"""Convolutional networks from torchvision and timm."""

import pytest
import torch

from .networks import UNet, dcgan

models = pytest.importorskip("torchvision.models")
timm = pytest.importorskip("timm")

TORCHVISION = [
    "resnet18",
    "resnet50",
    "resnext50_32x4d",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "efficientnet_b0",
    "densenet121",
    "regnet_y_400mf",
    "shufflenet_v2_x0_5",
    "mnasnet0_5",
    "squeezenet1_1",
]
TIMM = ["resnetv2_18", "cs3darknet_s", "ghostnet_050", "repvgg_a0", "dla34", "tf_efficientnetv2_b0", "mobilevit_xxs"]


class Detector(torch.nn.Module):
    """RetinaNet's losses or, in eval, its raw predictions, on a backbone with FrozenBatchNorm2d."""

    def __init__(self):
        super().__init__()
        backbone = models.detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
        self.net = models.detection.RetinaNet(backbone, 3, min_size=64, max_size=64)

    def forward(self, images):
        if not self.training:
            return self.net.head(list(self.net.backbone(images).values()))
        target = {"boxes": images.new_tensor([[5, 9, 40, 50]]), "labels": images.new_tensor([1], dtype=torch.long)}
        return self.net(list(images), [target] * len(images))


# Each gives a factory, the input's shape for comparing results, and its shape for measuring memory.
IMAGES = (3, 3, 64, 64), (8, 3, 160, 160)
ARCHITECTURES = {
    **{name: (lambda name=name: models.get_model(name, num_classes=10), *IMAGES) for name in TORCHVISION},
    **{name: (lambda name=name: timm.create_model(name, num_classes=10), *IMAGES) for name in TIMM},
    "lraspp": (lambda: models.get_model("lraspp_mobilenet_v3_large", weights_backbone=None), *IMAGES),
    "ssdlite_backbone": (
        lambda: models.get_model("ssdlite320_mobilenet_v3_large", weights_backbone=None).backbone,
        *IMAGES,
    ),
    "retinanet": (Detector, (2, 3, 64, 64), (8, 3, 64, 64)),
    "r2plus1d": (lambda: models.get_model("r2plus1d_18"), (2, 3, 4, 32, 32), (2, 3, 8, 64, 64)),
    "unet": (UNet, *IMAGES),
    "dcgan": (dcgan, (4, 16, 1, 1), (64, 16, 1, 1)),
}
