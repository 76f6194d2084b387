import torch
from torch import nn
from torch.nn.functional import softplus


def train(config, context):
    width, lr = config["trainer"]["width"], config["optim"]["lr"]
    maker = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 1))
    judge = nn.Sequential(nn.Linear(1, width), nn.ReLU(), nn.Linear(width, 1))
    maker_optim = torch.optim.Adam(maker.to(context.device).parameters(), lr)
    judge_optim = torch.optim.Adam(judge.to(context.device).parameters(), lr)
    parts = {"maker": maker, "judge": judge, "maker_optim": maker_optim, "judge_optim": judge_optim}
    if saved := context.restore():
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for _epoch in context.epochs():
        for _step in range(25):
            real = 2 + torch.randn(128, 1, device=context.device) / 2
            fake = maker(torch.randn(128, 4, device=context.device))
            descend(judge_optim, softplus(-judge(real)) + softplus(judge(fake.detach())))
            descend(maker_optim, softplus(-judge(fake)))
        distance = (real.sort(0).values - fake.sort(0).values).abs().mean()
        context.report({"distance": distance}, state=parts)


def descend(optimiser, losses):
    optimiser.zero_grad()
    losses.mean().backward()
    optimiser.step()
