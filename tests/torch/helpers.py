"""What the tests of tracers share."""

import torch

# How Permutation(ORDER) stands in an exported program
STORED_ORDER = "v1:constant:u2:AwAAAAQAAQAFAAIA"


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Pairing(Calling):
    def forward(self, x, other):
        return self.function(x, other)
