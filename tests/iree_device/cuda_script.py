"""A script that was written for CUDA. Its argument is a directory for its files."""

import sys
import threading

import torch
from torch import nn
from torch.utils.data import DataLoader

assert torch.cuda.is_available() and torch.cuda.device_count() == 1
torch.cuda.set_device(0)
torch.cuda.manual_seed_all(0)
torch.backends.cudnn.benchmark = True
device = torch.device("cuda:0")

model = nn.Linear(4, 4).cuda()
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(init_scale=4.0)
assert model.to("cuda").weight.is_cuda and model.weight.device == device and not torch.ones(1).is_cuda
assert scaler.is_enabled() and torch.cuda.amp.GradScaler().is_enabled()

start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record()
before = model.bias.tolist()
for batch in DataLoader(torch.ones(6, 4), batch_size=3, pin_memory=True):
    with torch.autocast("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        y = model(batch.cuda(non_blocking=True))
        loss = y.sum() / 2
    assert y.dtype is torch.float16
    y.register_hook(lambda grad: torch.empty(1, device="cuda") is None or None)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
end.record()
torch.cuda.synchronize()
assert start.elapsed_time(end) > 0 and torch.cuda.max_memory_allocated() > 0
torch.testing.assert_close(model.bias.tolist(), [value - 0.3 for value in before])

generator = torch.Generator(device="cuda").manual_seed(0)
assert isinstance(generator, torch.Generator) and torch.rand(8, device="cuda", generator=generator).is_cuda
assert torch.cuda.FloatTensor([1]).device == torch.ones(1).to(0).device == device
for kind in (torch.cuda.HalfTensor, "torch.cuda.HalfTensor"):
    assert torch.ones(1).type(kind).type() == "torch.iree.HalfTensor"
assert nn.DataParallel(nn.Identity())(torch.ones(2)).is_cuda and "bytes" in torch.cuda.memory_summary()

torch.save(torch.ones(2), f"{sys.argv[1]}/saved")
made = [torch.load(f"{sys.argv[1]}/saved", map_location="cuda")]
thread = threading.Thread(target=lambda: made.append(torch.empty(1, device="cuda")))
thread.start()
thread.join()
torch.set_default_device("cuda")
assert [x.device for x in (*made, torch.empty(1))] == [device] * 3
torch.set_default_device(None)
print("trained on", torch.cuda.get_device_name(0))

try:
    torch.cuda.CUDAGraph()
except Exception as error:
    print(error)

# What fails when a script imports Triton, and it is not installed.
raise ModuleNotFoundError("No module named 'triton'", name="triton")
