"""Adapts a runoff model to rivers that it has never seen, from 5 and from 20 measurements.

    python examples/rivers.py CAMELS_FOLDER

The folder is CAMELS-US as published (Newman et al. 2015, Addor et al. 2017): it holds, at any
depth, basin_mean_forcing/daymet and usgs_streamflow. A task is one basin.
"""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import mse_loss

import subgd_fast as sg
from subgd_fast.validation.rivers import Task, episode, network, pooled, read_basins, split


def compare(basins: list[Task]) -> None:
    known = 2 * len(basins) // 3
    training, held_out = split(basins, known)

    # One model for all known rivers, then one per river, then the directions in which they differ.
    model = network(inputs=training[0][0].shape[1])
    everything = [pooled(training)]
    base = sg.finetune(model, everything, mse_loss, steps=4000, lr=3e-3, batch_size=512).model(0)
    tuned = sg.finetune(base, training, mse_loss, steps=500, lr=1e-3, batch_size=64)
    space = sg.Subspace.from_deltas(tuned.deltas, base)

    print(f"{known} basins to learn and tune on; effective rank {space.effective_rank:.1f}.")
    print(f"Standardized mean squared error of log discharge on {len(held_out)} held-out basins:")
    print("shots  unadapted    SGD  SubGD")
    for shots in (5, 20):
        tuning = [episode(basin, shots, 100) for basin in 2 * training]
        supports, queries = zip(
            *(episode(basin, shots, 300) for basin in 10 * held_out), strict=True
        )
        inputs, targets = (torch.stack(part) for part in zip(*queries, strict=True))
        errors = [mse_loss(base(inputs), targets).item()]
        for directions in (None, space):  # None is plain gradient descent
            best = sg.tune(base, directions, tuning, mse_loss)
            fleet = sg.adapt(base, directions, supports, mse_loss, lr=best.lr, steps=best.steps)
            errors.append(mse_loss(torch.stack(fleet.predict(inputs)), targets).item())
        print("{:5d} {:10.3f} {:6.3f} {:6.3f}".format(shots, *errors))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    try:
        compare(read_basins(args.folder, least=3))
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
