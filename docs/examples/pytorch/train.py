"""Trains a small network to tell a point's quadrant, and saves it as the model's `model.pt`."""

from pathlib import Path

import torch
from torch import nn

torch.manual_seed(0)
points = torch.randn(1024, 2)
quadrants = (points[:, 0] < 0) + 2 * (points[:, 1] < 0)
network = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 4))
optimizer = torch.optim.Adam(network.parameters(), lr=0.05)
for _ in range(200):
    optimizer.zero_grad()
    nn.functional.cross_entropy(network(points), quadrants).backward()
    optimizer.step()

traced = torch.jit.trace(nn.Sequential(network, nn.Softmax(dim=1)).eval(), points)
traced.save(Path(__file__).parent / "models/quadrant/1/model.pt")
