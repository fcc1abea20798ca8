"""The corn pipeline as one would first port it, with the `tfrecord` package and stock PyTorch: a baseline for speed.

It is not TensorFlow's arithmetic: Adam's epsilon, the flatten order and the average all differ.

    python tools/plain_port.py records/train.tfrecords CLASSES
"""

import sys

import numpy as np
import torch
from tfrecord.torch.dataset import TFRecordDataset
from torch import nn


def network(shape, classes, channels=(64, 128)):
    height, width, inputs = shape
    layers = []
    for count in channels:
        layers += [nn.Conv2d(inputs, count, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)]
        height, width, inputs = -(-height // 2), -(-width // 2), count
    head = [nn.Flatten(), nn.Linear(height * width * inputs, 10), nn.ReLU(), nn.Dropout(0.5), nn.Linear(10, classes)]
    return nn.Sequential(*layers, *head)


def batches(path, shape, batch_size):
    def decode(record):
        return np.frombuffer(record["img_raw"], np.uint8).reshape(shape).transpose(2, 0, 1).copy(), record["label"][0]

    records = TFRecordDataset(str(path), None, {"img_raw": "byte", "label": "int"}, 256, decode)
    while True:
        yield from torch.utils.data.DataLoader(records, batch_size, drop_last=True)


def training_losses(path, classes, shape=(128, 128, 3), batch_size=100, rate=1e-4, channels=(64, 128)):
    """Train without end, yielding each step's loss."""
    model = network(shape, classes, channels)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.99))
    optimizer = torch.optim.Adam(model.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.99)
    matrices = [layer.weight for layer in model if isinstance(layer, nn.Linear)]
    for images, labels in batches(path, shape, batch_size):
        loss = nn.functional.cross_entropy(model(images / 255 - 0.5), labels.long())
        loss = loss + 1e-4 * sum(matrix.square().sum() / 2 for matrix in matrices)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        average.update_parameters(model)
        yield loss.item()


if __name__ == "__main__":
    for step, loss in zip(range(1, 151), training_losses(sys.argv[1], int(sys.argv[2])), strict=False):
        print(step, loss)
