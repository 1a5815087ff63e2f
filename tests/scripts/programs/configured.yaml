steps: 10
twice: ${double:${steps}}
model: {_target_: torch.nn.Linear, in_features: 4, out_features: 2}
optimizer: {_target_: torch.optim.SGD, lr: 0.1, momentum: 0.9}
hydra: {job: {chdir: true}, run: {dir: outputs}}
