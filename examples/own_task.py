"""Your own data, collate function, loss and metric: mpirun -n 3 python examples/own_task.py"""

import numpy as np

from minitrain import Settings, Trainer, nn

points = [{"x": x, "y": np.sin(3 * x)} for x in np.linspace(-1, 1, 500)]  # Anything with len and [i].


def collate(examples):
    return np.array([[e["x"]] for e in examples]), np.array([[e["y"]] for e in examples])


def squared_error(outputs, targets):
    """Each example's loss, and the gradient of their sum."""
    return ((outputs - targets) ** 2).sum(axis=1), 2 * (outputs - targets)


def close_enough(outputs, targets):
    return np.abs(outputs - targets)[:, 0] < 0.1


model = nn.Sequential(nn.Linear(1, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
settings = Settings(stage="zero2", lr=0.02, schedule="cosine", batch_size=20, epochs=8)
trainer = Trainer(
    model, points[::2], points[1::2], settings, loss=squared_error, metric=close_enough, collate=collate
)
trainer.fit()
predictions = trainer.predict(points)  # In input order, on every rank.
if trainer.comm.rank == 0:
    print(f"sin({3 * points[400]['x']:.2f}) is about {predictions[400, 0]:.2f}")
