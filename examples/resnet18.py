"""ResNet-18 (He et al. 2016), with the tensor names that its published checkpoints use."""

from importlib import import_module
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn


class Block(nn.Module):
    """Two convolutions, added to their input. One that widens also halves the resolution."""

    def __init__(self, channels_in: int, channels: int) -> None:
        super().__init__()
        widens = channels != channels_in
        self.conv1 = nn.Conv2d(channels_in, channels, 3, 2 if widens else 1, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.downsample = nn.Sequential()  # while empty, it passes its input on
        if widens:
            self.downsample.append(nn.Conv2d(channels_in, channels, 1, stride=2, bias=False))
            self.downsample.append(nn.BatchNorm2d(channels))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(hidden)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Takes RGB images [N, 3, height, width] with values from 0 to 1."""

    def __init__(self, classes: int = 1000, width: int = 64) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.pool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = _stage(width, width)
        self.layer2 = _stage(width, 2 * width)
        self.layer3 = _stage(2 * width, 4 * width)
        self.layer4 = _stage(4 * width, 8 * width)
        self.fc = nn.Linear(8 * width, classes)

    def features(self, images: Tensor) -> Tensor:
        # The weights expect inputs standardized by ImageNet's statistics.
        mean = images.new_tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
        std = images.new_tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
        x = self.pool(self.bn1(self.conv1((images - mean) / std)).relu())
        return self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean(dim=(2, 3))

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.features(images))


def _stage(channels_in: int, channels: int) -> nn.Sequential:
    return nn.Sequential(Block(channels_in, channels), Block(channels, channels))


def pretrained(file: Path | None = None) -> ResNet18:
    """With the ImageNet weights of Wightman et al. 2021, downloaded unless `file` holds them."""
    if file is None:
        hub = import_module("huggingface_hub")  # optional: nothing else needs it
        file = Path(hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model = ResNet18()
    model.load_state_dict(load_file(file))
    return model.eval()
