# mypy: allow-subclassing-any
"""`xla-convnet`, `mlp`, `gpt` and `llama` in PyTorch: on an XLA device, or under DistributedDataParallel.

Each replica is a process, and they meet over gloo. On the CPU, torch-xla's own all-reduce aborts and its
SPMD mode would share BatchNorm's statistics, so there the gradients are averaged over gloo by hand.
"""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from . import gpt_in_torch, llama_in_torch
from .exchange import LR_DECAY_EVERY, REPLICAS, THEIRS, Array, Notes, Problem, Tensors, is_embedding


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(1, 10, 5), nn.BatchNorm2d(10)
        self.conv2, self.bn2 = nn.Conv2d(10, 20, 5), nn.BatchNorm2d(20)
        self.fc1, self.fc2 = nn.Linear(320, 50), nn.Linear(50, 10)

    def forward(self, x: Any) -> Any:
        x = self.bn1(F.relu(F.max_pool2d(self.conv1(x), 2)))
        x = self.bn2(F.relu(F.max_pool2d(self.conv2(x), 2)))
        return F.log_softmax(self.fc2(F.relu(self.fc1(x.flatten(1)))), dim=1)


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(784, 256), nn.Linear(256, 10)

    def forward(self, x: Any) -> Any:
        return self.fc2(F.relu(self.fc1(x.flatten(1))))


def to_torch(name: str, values: Array, channels: int) -> Any:
    """Kernels become OIHW and dense weights (out, in). fc1's inputs go from H, W, C order to C, H, W."""
    tensor = torch.from_numpy(values)
    if is_embedding(name):
        return tensor
    if name == "fc1.weight":
        tensor = tensor.unflatten(0, (-1, channels)).transpose(0, 1).flatten(0, 1)
    return tensor.permute(3, 2, 0, 1) if tensor.ndim == 4 else tensor.t()


def from_torch(name: str, tensor: Any, channels: int) -> Any:
    tensor = tensor.detach().cpu()
    if is_embedding(name):
        return tensor.numpy()
    tensor = tensor.permute(2, 3, 1, 0) if tensor.ndim == 4 else tensor.t()
    if name == "fc1.weight":
        tensor = tensor.unflatten(0, (channels, -1)).transpose(0, 1).flatten(0, 1)
    return tensor.numpy()


def replicas_mean(tensor: Any) -> Any:
    total = tensor.detach().cpu().clone()
    dist.all_reduce(total)
    return total / REPLICAS


def train(problem: Problem) -> None:
    rank, on_xla = int(os.environ["RANK"]), problem.framework == "xla"
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64 if problem.precision == "fp64" else torch.float32)
    dist.init_process_group("gloo", store=dist.FileStore("meeting", REPLICAS), rank=rank, world_size=REPLICAS)
    device = "cpu"
    if on_xla:
        import torch_xla

        device = torch_xla.device()
    language_model = {"gpt": gpt_in_torch.GPT, "llama": llama_in_torch.Llama}.get(problem.recipe)
    image_model = MLP if problem.recipe == "mlp" else ConvNet
    model: Any = language_model(problem.vocabulary) if language_model else image_model()
    channels = model.conv2.out_channels if isinstance(model, ConvNet) else 1  # Of the image that fc1 reads.
    start = {name: to_torch(name, values, channels) for name, values in problem.weights.items()}
    model.load_state_dict(dict(model.named_buffers()) | start)
    model.to(device)
    # By default DDP would overwrite every replica's BatchNorm statistics with rank 0's.
    parallel = model if on_xla else nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    criterion, state_names = nn.CrossEntropyLoss(), {"m": "exp_avg", "v": "exp_avg_sq"}
    if language_model:
        optimizer, schedule = gpt_in_torch.optimizer_and_schedule(model, problem.schedule_steps)
    elif problem.recipe == "mlp":
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, LR_DECAY_EVERY, gamma=0.9)
    else:
        criterion, optimizer = nn.NLLLoss(), torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
        schedule, state_names = None, {"velocity": "momentum_buffer"}

    def inputs(x: Array) -> Any:
        if language_model:
            return torch.from_numpy(x).long().to(device)
        # With one channel, `contiguous()` would leave it channels-last, where BatchNorm sums less exactly.
        return torch.from_numpy(x).permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format).to(device)

    def by_name(tensors: dict[str, Any]) -> Tensors:
        return {name: from_torch(name, tensor, channels) for name, tensor in tensors.items()}

    def statistics() -> dict[str, Any]:
        return {name: replicas_mean(buffer) for name, buffer in model.named_buffers() if buffer.ndim}

    def look() -> tuple[Tensors, Tensors]:
        return by_name(gradients), by_name(parameters | statistics())

    notes, parameters = Notes(len(problem.x)), dict(model.named_parameters())
    for x, labels in problem.batches():
        optimizer.zero_grad()
        outputs = parallel(inputs(x[rank]))
        loss = criterion(outputs.flatten(0, -2), torch.from_numpy(labels[rank]).long().flatten().to(device))
        loss.backward()
        if on_xla:
            torch_xla.sync()
            for parameter in parameters.values():
                parameter.grad = replicas_mean(parameter.grad).to(device)
        gradients = {name: parameter.grad.clone() for name, parameter in parameters.items()}
        if language_model:
            gpt_in_torch.clip(list(parameters.values()))
        optimizer.step()
        if on_xla:
            torch_xla.sync()
        halves = [torch.empty(outputs.shape) for _ in range(REPLICAS)]
        dist.all_gather(halves, outputs.detach().cpu())
        notes.step(
            look, torch.cat(halves).numpy(), loss=replicas_mean(loss), lr=optimizer.param_groups[0]["lr"]
        )
        if schedule:
            schedule.step()
    model.load_state_dict(model.state_dict() | statistics())
    if rank == 0:
        state = {
            ours: by_name({name: optimizer.state[p][theirs] for name, p in parameters.items()})
            for ours, theirs in state_names.items()
        }
        test_logits = model.eval()(inputs(problem.test_x)).detach().cpu().numpy()
        notes.finish(Path(THEIRS), test_logits, state, "torch torch-xla" if on_xla else "torch")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    train(Problem())
