"""Trains with Hydra, which changes the directory, sets up logging and keeps singletons."""

import logging
import os

import events
import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("double", lambda number: 2 * number)
log = logging.getLogger(__name__)


@hydra.main(config_path=".", config_name="configured", version_base=None)
def main(config):
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(rank := torch.distributed.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(hydra.utils.instantiate(config.model))
    optimizer = hydra.utils.instantiate(config.optimizer, model.parameters())
    for step in range(config.steps):
        optimizer.zero_grad()
        model(torch.randn(4, 4)).square().mean().backward()
        optimizer.step()
        events.at_step(step)
    log.info("%s has ended", name := HydraConfig.get().job.name)
    os.makedirs(result := hydra.utils.to_absolute_path("result"), exist_ok=True)
    torch.save((model.state_dict(), name, config.twice), f"{result}/{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
