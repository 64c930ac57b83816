"""dlm's update in PyTorch: clipping, fused AdamW, Muon on the blocks' matrices, and the weights' average."""

import re
from typing import Any

import torch
from torch import Tensor


def orthogonalised(x: Tensor) -> Tensor:
    """Newton-Schulz, on a batch of matrices of norm 1. Tall ones multiply by XᵀX, which is the smaller."""
    is_tall = x.shape[1] > x.shape[2]
    for _ in range(5):
        gram = x.mT @ x if is_tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, *((x, polynomial) if is_tall else (polynomial, x)), beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """As `torch.optim.Muon`, but in any precision, and with the matrices of one shape as one batch."""

    def __init__(self, matrices: list[Tensor], dtype: torch.dtype, **settings: float) -> None:
        groups = []
        for shape in dict.fromkeys(matrix.shape for matrix in matrices):
            same = [matrix for matrix in matrices if matrix.shape == shape]
            groups.append({"params": same, "first": same[0].new_zeros(len(same), *shape)})
        super().__init__(groups, settings)
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights, first, rate, beta = (group[key] for key in ("params", "first", "lr", "momentum"))
            u = torch.stack([weight.grad for weight in weights])
            u.lerp_(first.lerp_(u, 1 - beta), beta)
            u /= torch.linalg.matrix_norm(u, keepdim=True).clamp(min=1e-7)
            updates = u.copy_(orthogonalised(u.to(self.dtype))).unbind()
            torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
            torch._foreach_add_(weights, updates, alpha=-rate * max(1, u.shape[1] / u.shape[2]) ** 0.5)


class Optimizer:
    def __init__(self, weights: dict[str, Tensor], recipe: dict[str, Any]) -> None:
        def named(pattern: str) -> list[Tensor]:
            return [weight for name, weight in weights.items() if re.fullmatch(pattern, name)]

        def group(pattern: str, rate: str = "learning_rate", decay: float = 0) -> dict[str, Any]:
            return {"params": named(pattern), "lr": train[rate], "weight_decay": decay}

        self.train = train = recipe["train"]
        self.weights, self.average = named(".*"), [weight.detach().clone() for weight in weights.values()]
        self.clipped = [named(r".*\.(weight|bias|gain)"), named("table"), named("schedule.*")]
        by_muon = r"\w+\.\d+\..*weight" if train["muon"] else "$"
        groups = [
            group(rf"(?!{by_muon}).*\.weight", decay=train["weight_decay"]),
            group(r".*\.(bias|gain)"),
            group("table", "table_learning_rate"),
            group("schedule.ends", "schedule_learning_rate", 0.1 * recipe["clock"]["as_plaid"]),
            group("schedule.shape", "schedule_learning_rate"),
        ]
        betas = train["beta1"], train["beta2"]
        self.rules: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, betas=betas, eps=train["eps"], fused=True)
        ]
        if train["muon"]:
            dtype = torch.bfloat16 if train["precision"] == "bf16" else torch.float32
            rate, decay = train["muon"] * train["learning_rate"], train["weight_decay"]
            self.rules.append(Muon(named(by_muon), dtype, lr=rate, weight_decay=decay, momentum=betas[0]))
        self.rates = [(group, group["lr"]) for rule in self.rules for group in rule.param_groups]

    def step(self, number: int) -> None:
        """Step `number` of a run, counted from 0. It uses up the gradients."""
        train = self.train
        rising = (number + 1) / max(1, train["warmup"])
        falling = (train["steps"] - number) / max(1, train["decay_share"] * train["steps"])
        for group, rate in self.rates:
            group["lr"] = rate * min(1, rising, falling)
        for part in filter(None, self.clipped) if train["clip"] else []:
            torch.nn.utils.clip_grad_norm_(part, train["clip"])
        for rule in self.rules:
            rule.step()
            rule.zero_grad()
        with torch.no_grad():
            kept = min(train["ema"], (number + 2) / (number + 11))
            torch._foreach_lerp_(self.average, self.weights, 1 - kept)
