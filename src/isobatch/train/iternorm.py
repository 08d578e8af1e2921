"""Whitening by Newton's iteration (Huang, Zhou, Zhu, Liu and Shao, CVPR 2019)."""

import torch
from torch import Tensor, nn

from isobatch.errors import SetupError
from isobatch.train.accountant import check_range


class IterNorm(nn.Module):  # type: ignore[misc]
    """In place of BatchNorm, for [examples, channels, ...]. A group that does not divide them is halved."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        *,
        group_size: int = 64,
        iterations: int = 5,
    ) -> None:
        super().__init__()
        check_range("num_features", num_features, 1, 1e9)
        check_range("momentum", momentum, 0, 1)
        check_range("group_size", group_size, 1, 1e9)
        check_range("iterations", iterations, 1, 100)
        size = min(group_size, num_features)
        while num_features % size:
            size //= 2
        self.num_features, self.group_size, self.iterations = num_features, size, iterations
        self.eps, self.momentum, self.affine = eps, momentum, affine
        self.register_parameter("weight", nn.Parameter(torch.ones(num_features)) if affine else None)
        self.register_parameter("bias", nn.Parameter(torch.zeros(num_features)) if affine else None)
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_whitening", torch.eye(size).repeat(num_features // size, 1, 1))

    def reset_running_stats(self) -> None:
        self.running_mean.zero_()
        self.running_whitening.copy_(torch.eye(self.group_size))

    def extra_repr(self) -> str:
        return f"{self.num_features}, group_size={self.group_size}, iterations={self.iterations}"

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 2 or x.shape[1] != self.num_features:
            raise SetupError(
                f"IterNorm has {self.num_features} channels, and got the shape {tuple(x.shape)}."
            )
        if self.training and x.numel() < 2 * self.num_features:
            raise SetupError(f"To train, IterNorm needs two values a channel, and got {tuple(x.shape)}.")
        # The iteration diverges in half precision.
        with torch.autocast(x.device.type, enabled=False):
            last = x.movedim(1, -1)
            rows = last.reshape(-1, self.num_features).to(torch.promote_types(x.dtype, torch.float32))
            centred = rows - (mean := rows.mean(0) if self.training else self.running_mean)
            # [groups, rows, group_size].
            groups = centred.view(-1, len(self.running_whitening), self.group_size).transpose(0, 1)
            whitening = self._learnt(groups, mean) if self.training else self.running_whitening.to(rows.dtype)
            if self.affine:
                whitening = whitening * self.weight.view(-1, self.group_size, 1)
            y = (groups @ whitening.mT).transpose(0, 1).reshape(last.shape)
            return (y + self.bias if self.affine else y).movedim(-1, 1).to(x.dtype)

    def _learnt(self, groups: Tensor, mean: Tensor) -> Tensor:
        identity = torch.eye(self.group_size, dtype=groups.dtype, device=groups.device)
        covariance = groups.mT @ groups / groups.shape[1] + self.eps * identity
        trace = (covariance * identity).sum((1, 2), keepdim=True)
        # P <- (3 P - P^3 S) / 2 in its coupled form, which carries S P beside P. The iterates are the same,
        # but it is stable where the plain form is not.
        root, inverse_root = covariance / trace, identity
        for _ in range(self.iterations):
            step = 1.5 * identity - 0.5 * inverse_root @ root
            root, inverse_root = root @ step, step @ inverse_root
        whitening = inverse_root * trace.rsqrt()
        with torch.no_grad():
            for running, now in ((self.running_mean, mean), (self.running_whitening, whitening)):
                running += self.momentum * (now.detach() - running)
        return whitening
